"""A server that runs for one command. It sandboxes models like any other, and requires a random key."""

from __future__ import annotations

import json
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
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from app.cli.errors import CommandError, Exit
from app.cli.flags import EMBEDDED_SETTINGS
from app.cli.terminal import echo
from app.settings import Settings
from engine.convert.service.prestart import prestart
from engine.sandbox.platform import unconfined_reason

_STOP_SECONDS = 15
_LOG_LINES = 20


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
                target=_serve, args=(settings, listener, (ours, theirs), scratch, log.fileno())
            )
            stack.enter_context(ours)
            process.start()
        try:
            try:
                yield url, key
            finally:
                ours.close()
                process.join(_STOP_SECONDS)
                process.kill()
                process.join()
        except CommandError as error:
            if error.exit_code != Exit.SERVER:
                raise
            log.seek(0)
            lines = [line for entry in log for line in _log_message(entry).splitlines()][-_LOG_LINES:]
            if error.code == "unreachable" and lines:
                raise CommandError(Exit.SERVER, "not_started", lines[-1].removeprefix("graphferry: ")) from None
            error.problem["log"] = lines
            raise


def _log_message(entry: str) -> str:
    """The text of a warning or error. Log lines are JSON, except the reason why a server could not start."""
    try:
        fields = json.loads(entry)
        return "" if fields["level"] == "info" else f"{fields['message']}\n{fields.get('exception', '')}"
    except (ValueError, TypeError, KeyError):
        return entry


def _serve(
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
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)  # PyTorch leaves caches there
    signal.signal(signal.SIGINT, _exit_once)
    try:
        threading.Thread(target=_stop_with_parent, args=parent_link[1:], daemon=True).start()
        with prestart(settings):
            from app.server import serve  # noqa: PLC0415 - this import overlaps with the converter's start

            sys.exit(serve(settings, listener))
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        shutil.rmtree(scratch, ignore_errors=True)  # the command cannot, if it was killed


def _exit_once(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.exit()


def _stop_with_parent(parent_link: socket.socket) -> None:
    """Stops the server when the command exits or is killed. A second SIGINT tells uvicorn not to wait for requests."""
    parent_link.recv(1)
    while True:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)
