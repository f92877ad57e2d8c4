"""A server for one command. It confines models as any server does, and answers only to a key that is never shown."""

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
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from app.cli.errors import CommandError, Exit
from app.cli.flags import PRIVATE_SETTINGS
from app.cli.terminal import say
from app.settings import Settings
from engine.convert.service.prestart import prestart
from engine.sandbox.policy import unconfined_reason

_PATIENCE_SECONDS = 15
_LOG_LINES = 20


@contextmanager
def private_server(arguments: Namespace, data_dir: Path | None = None) -> Iterator[tuple[str, str]]:
    """Its URL and key. It listens already, so a request simply waits for it to start."""
    with ExitStack() as stack:
        scratch = Path(tempfile.mkdtemp(prefix="graphferry-"))
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        log = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
        key = secrets.token_hex(32)
        given = {name: getattr(arguments, name) for name in PRIVATE_SETTINGS}
        if arguments.command != "infer":
            given["device"] = "cpu"  # it runs nothing, and a GPU takes seconds to start
        store = data_dir or scratch / "store"
        settings = Settings(data_dir=store, api_key=(key,), workers=1, fronts=1, log_requests=0, **given)
        if obstacle := unconfined_reason(settings):
            say(("warning", "yellow"), f": The model is not confined ({obstacle}), so it must be trusted.", aside=True)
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
                process.join(_PATIENCE_SECONDS)
                process.kill()
                process.join()
        except CommandError as error:
            if error.exit_code != Exit.SERVER:
                raise
            log.seek(0)
            lines = [line for entry in log for line in _complaint(entry).splitlines()][-_LOG_LINES:]
            if error.code == "unreachable" and lines:
                raise CommandError(Exit.SERVER, "not_started", lines[-1].removeprefix("graphferry: ")) from None
            error.problem["log"] = lines
            raise


def _complaint(entry: str) -> str:
    """The log is JSON, but why a server could not start is plain text."""
    try:
        fields = json.loads(entry)
        return "" if fields["level"] == "info" else f"{fields['message']}\n{fields.get('exception', '')}"
    except (ValueError, TypeError, KeyError):
        return entry


def _serve(
    settings: Settings, listener: socket.socket, lifeline: tuple[socket.socket, socket.socket], scratch: Path, log: int
) -> None:
    os.setsid()  # the terminal's Ctrl-C is for the command, which then stops us
    lifeline[0].close()
    for stream in (1, 2):
        os.dup2(log, stream)
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)  # PyTorch leaves caches there
    signal.signal(signal.SIGINT, _leave)
    try:
        threading.Thread(target=_watch, args=lifeline[1:], daemon=True).start()
        # A store that has been used before may need no converter.
        with nullcontext() if settings.data_dir.expanduser().exists() else prestart(settings):
            from app.server import serve  # noqa: PLC0415 - it loads while the converter and the command load theirs

            sys.exit(serve(settings, listener))
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        shutil.rmtree(scratch, ignore_errors=True)  # the command cannot, if it was killed


def _leave(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.exit()


def _watch(lifeline: socket.socket) -> None:
    """When the command goes, however it does, so do we. A second SIGINT tells uvicorn not to wait for requests."""
    lifeline.recv(1)
    while True:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)
