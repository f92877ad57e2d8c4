"""A server that runs for one command. It sandboxes models like any other, and requires a random key.

Run as a program, it is the Python API's private server, which `graphferry/_private_server.py` starts.
"""

from __future__ import annotations

import multiprocessing
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import wait
from pathlib import Path

from app.cli.errors import CommandError, Exit
from app.cli.flags import EMBEDDED_SETTINGS
from app.cli.terminal import echo
from app.settings import Settings, add_flags
from engine.convert.service.prestart import prestart
from engine.process.spawn import inherited_socket
from engine.sandbox.platform import unconfined_reason
from graphferry._private_server import STOP_SECONDS, log_messages

_CONVERTER_IDLE_SECONDS = 3600


@contextmanager
def embedded_server(arguments: Namespace, data_dir: Path | None = None) -> Iterator[tuple[str, str]]:
    """Yields its URL and key at once. The socket is already listening, so a request waits until the server is up."""
    with ExitStack() as stack:
        scratch = Path(tempfile.mkdtemp(prefix="graphferry-"))
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        log = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
        key = secrets.token_hex(32)
        given = {name: getattr(arguments, name) for name in EMBEDDED_SETTINGS}
        if arguments.command not in ("infer", "bench"):
            given["device"] = "cpu"  # it runs nothing, and a GPU takes seconds to start
        if arguments.command != "bench":
            given |= {"workers": 1, "fronts": 1}
        store = data_dir or scratch / "store"
        settings = Settings(data_dir=store, api_key=(key,), log_requests=0, **given)
        if reason := unconfined_reason(settings):
            echo(("warning", "yellow"), f": The model is not confined ({reason}), so it must be trusted.", stderr=True)
        ours, theirs = socket.socketpair()
        with socket.create_server(("127.0.0.1", 0)) as listener, theirs:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            process = multiprocessing.get_context("fork").Process(
                target=_serve_in_fork, args=(settings, listener, (ours, theirs), scratch, log.fileno())
            )
            stack.enter_context(ours)
            process.start()
        try:
            try:
                yield url, key
            finally:
                ours.close()
                process.join(STOP_SECONDS)
                process.kill()
                process.join()
        except CommandError as error:
            if error.exit_code != Exit.SERVER:
                raise
            lines = log_messages(log)
            if error.code == "unreachable" and lines:
                raise CommandError(Exit.SERVER, "not_started", lines[-1]) from None
            error.problem["log"] = lines
            raise


def _serve_in_fork(
    settings: Settings,
    listener: socket.socket,
    parent_link: tuple[socket.socket, socket.socket],
    scratch: Path,
    log: int,
) -> None:
    os.setsid()  # so that Ctrl-C reaches only the command, which then stops this process
    parent_link[0].close()
    for stream in (1, 2):
        os.dup2(log, stream)
    _serve(settings, listener, parent_link[1], scratch)


def _serve(settings: Settings, listener: socket.socket, parent_link: socket.socket, scratch: Path) -> None:
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)  # PyTorch leaves caches there
    signal.signal(signal.SIGINT, _exit_once)
    try:
        threading.Thread(target=_stop_with_parent, args=(parent_link,), daemon=True).start()
        with prestart(settings):
            from app.server import serve  # noqa: PLC0415 - this import overlaps with the converter's start

            sys.exit(serve(settings, listener))
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if wait([parent_link], 0):  # the parent cannot, if it was killed; otherwise it may start another server there
            shutil.rmtree(scratch, ignore_errors=True)


def _exit_once(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.exit()


def _stop_with_parent(parent_link: socket.socket) -> None:
    """Stops the server when the command exits or is killed. A second SIGINT tells uvicorn not to wait for requests."""
    parent_link.recv(1)
    while True:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)


def _serve_privately(listener: socket.socket, parent_link: socket.socket, scratch: Path) -> None:
    parser = ArgumentParser(prog="graphferry")
    add_flags(parser, EMBEDDED_SETTINGS)  # for their environment variables
    given = vars(parser.parse_args([]))
    given.update(device="cpu", workers=1, fronts=1, log_requests=0)
    key = parent_link.recv(1024).decode()
    settings = Settings(data_dir=scratch / "store", api_key=(key,), converter_idle=_CONVERTER_IDLE_SECONDS, **given)
    _serve(settings, listener, parent_link, scratch)


if __name__ == "__main__":
    _serve_privately(inherited_socket(1), inherited_socket(2), Path(sys.argv[3]))
