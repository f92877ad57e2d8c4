"""A real server while it writes to its store: slowly, or until it is killed."""

import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil

from tests.app.processes import eventually, is_gone
from tests.app.routes.test_damage import FLAGS, add_to_one, adder
from tests.app.routes.test_jobs import start
from tests.support.service import serving, succeeded

INSTRUMENTED = """
import os, pathlib, threading, time, traceback
from app import cli
from engine.registry.jobs import Jobs
from engine.store import summary

here = pathlib.Path(__file__).parent

def reported(function):
    def call(*arguments):
        if threading.current_thread() is threading.main_thread() and (here / "watch").exists():
            (here / "on-the-loop").write_text("".join(traceback.format_stack()))
        return function(*arguments)
    return call

def write_end(jobs, job, write=Jobs._write_end):
    while job.name == "unrecorded":
        time.sleep(1)
    write(jobs, job)

os.fsync, Jobs._write_end = reported(os.fsync), write_end
summary._parse = summary.lru_cache(reported(summary._parse.__wrapped__))
cli.main()
"""


@contextmanager
def stalled_commit(root):
    """A reader keeps SQLite from committing. Yields a function that waits until the server is trying to."""
    with closing(sqlite3.connect(root / "names.sqlite", isolation_level=None)) as names:
        names.execute("BEGIN")
        names.execute("SELECT * FROM versions").fetchall()
        yield lambda: eventually((root / "names.sqlite-journal").exists)


def test_writes_stay_off_the_event_loop_and_a_kill_leaves_no_half_of_one(tmp_path):
    root, command = tmp_path / "data", tmp_path / "graphferry"
    command.write_text(f"#!{sys.executable}{INSTRUMENTED}")
    command.chmod(0o700)
    with serving(*FLAGS, data_dir=root, executable=command) as server, ThreadPoolExecutor() as threads:
        client = server.client
        (tmp_path / "watch").touch()
        first = succeeded(server.convert(adder(1), name="net"))["id"]
        succeeded(server.convert(adder(1), batching="false"))
        succeeded(client.patch("/models/net", json={"batching": True, "default_version": 1}))
        succeeded(client.put("/models/imported/versions", json={"served": [{"version": 3, "model": first}]}))
        assert client.delete(f"/models/{succeeded(server.convert(adder(2)))['id']}").status_code == 204
        assert not (tmp_path / "on-the-loop").exists(), (tmp_path / "on-the-loop").read_text()

        with stalled_commit(root) as wait_for_commit:
            job = start(server, adder(1), name="late").headers["location"]
            wait_for_commit()
            cancelling = threads.submit(client.delete, job)
            assert succeeded(add_to_one(server, "imported"))["outputs"]["y"]["data"] == [2]
            assert succeeded(client.get("/models/net"))["names"] == ["imported:3", "net:1"]
        assert succeeded(cancelling.result())["status"] == "succeeded"  # it came too late, and does not claim otherwise
        assert succeeded(client.get("/models/late"))["id"] == first

        job = start(server, adder(3), name="unrecorded").headers["location"]
        second = eventually(lambda: client.get("/models/unrecorded").json().get("id"))
        with stalled_commit(root) as wait_for_commit:
            threads.submit(server.convert, adder(4), name="never-named")
            wait_for_commit()
            assert len(list(root.glob("models/*"))) == 3
            family = psutil.Process(server.process.pid).children(recursive=True)
            server.process.kill()
            eventually(lambda: all(map(is_gone, family)))

    with serving(*FLAGS, data_dir=root, ready="/healthz") as server:
        state = succeeded(server.client.get(job))
        assert (state["status"], state["model"], state["error"]) == ("succeeded", second, None)
        assert {model["id"] for model in succeeded(server.client.get("/models"))["models"]} == {first, second}
