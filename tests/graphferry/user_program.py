"""A user's program, with an `app` and an `engine` of its own. test_wheel.py runs it against the installed wheel."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import app.mine
import httpx
import psutil

import engine
import graphferry

assert Path(graphferry.__file__).is_relative_to(sys.argv[1])
assert not {"numpy", "torch"} & {*sys.modules}
search_path = list(sys.path)


def interrupt():
    os.killpg(0, signal.SIGINT)  # as a terminal does


def check(model):
    assert model.infer([[1, -2]])["y"].tolist() == [[-1, 2]]


async def in_an_event_loop():
    return graphferry.convert("net.onnx")


with suppress(KeyboardInterrupt):
    threading.Timer(0.5, interrupt).start()
    graphferry.convert("net.onnx")
    signal.pause()
(server,) = psutil.Process().children()
with ThreadPoolExecutor() as threads:
    first, second = threads.map(graphferry.convert, ["net.onnx"] * 2)
del second
check(asyncio.run(in_an_event_loop()))
fork = multiprocessing.get_context("fork").Process(target=lambda: check(graphferry.convert("net.onnx")))
fork.start()
fork.join()
assert (fork.exitcode, psutil.Process().children()) == (0, [server])

port = next(each.laddr.port for each in server.net_connections() if each.status == psutil.CONN_LISTEN)
assert httpx.get(f"http://127.0.0.1:{port}/models", trust_env=False).status_code == 401
assert [folder.stat().st_mode & 0o777 for folder in Path(os.environ["TMPDIR"]).iterdir()] == [0o700]

server.kill()
check(first)
first.save("saved.onnx")
assert (app.mine.OWNER, engine.OWNER, sys.path) == ("user", "user", search_path)
assert "torch" not in sys.modules
sys.stdout.write(" ".join(str(each.pid) for each in psutil.Process().children(recursive=True)))
