"""The server behind `convert`: started on first use, shared by threads and forks, and stopped with the process."""

from __future__ import annotations

import atexit
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar

from graphferry.__main__ import SERVER_ROOT
from graphferry.errors import ServerError, UnreachableError

if TYPE_CHECKING:
    from graphferry._client import Client

_T = TypeVar("_T")
STOP_SECONDS = 15
_LOG_LINES = 20


class _Server:
    """It gets its key over a socket, and stops when that closes. A request that comes early waits until it is up."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.owner, self._key = folder, os.getpid(), secrets.token_hex(32)
        self.log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._clients: dict[int, Client] = {}
        self._link, theirs = socket.socketpair()
        self._link.sendall(self._key.encode())
        with theirs, socket.create_server(("127.0.0.1", 0)) as listener:
            self._url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            descriptors = [listener.fileno(), theirs.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "app.cli.embedded_server", *map(str, descriptors), folder],
                pass_fds=descriptors, env=os.environ | {"PYTHONPATH": _search_path()}, cwd="/",
                stdin=subprocess.DEVNULL, stdout=self.log, stderr=self.log,
                start_new_session=True,  # Ctrl-C ends a conversion, and not the server
            )  # fmt: skip

    def client(self) -> Client:
        """A fork must not use its parent's connections."""
        from graphferry._client import Client  # noqa: PLC0415 - httpx loads while the server starts

        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = Client(self._url, self._key)
        return self._clients[os.getpid()]

    def has_ended(self, seconds: float = 0) -> bool:
        return self._link.fileno() < 0 or bool(wait([self._link], seconds))

    def stop(self) -> None:
        with suppress(OSError), self._link:
            self._link.shutdown(socket.SHUT_RDWR)  # closing is not enough while a fork has a copy
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        self._process.kill()
        self._process.wait()
        for client in self._clients.values():
            client.close()
        self.log.close()


_server: _Server | None = None
_lock = threading.Lock()


def start() -> _Server:
    """One that has died is replaced by another on the same store, so that earlier models stay."""
    global _server  # noqa: PLW0603
    with _lock:
        if _server is None or _server.has_ended():
            if _server and _server.owner == os.getpid():
                _server.stop()
                _server = _Server(_server.folder)
            else:
                _server = _Server(Path(tempfile.mkdtemp(prefix="graphferry-")))
        return _server


def with_client(work: Callable[[Client], _T]) -> _T:
    """Tries once more if the server dies meanwhile."""
    for _ in range(2):
        server = start()
        try:
            return work(server.client())
        except UnreachableError:
            if not server.has_ended(1):
                raise
    with _lock:
        lines = [] if server.log.closed else log_messages(server.log)
    raise ServerError("not_started", f"The private server stopped: {(lines or ['it was killed'])[-1]}", log=lines)


def log_messages(log: IO[str]) -> list[str]:
    """The last warnings and errors. Log lines are JSON, except the reason why a server could not start."""
    log.seek(0)
    return [line.removeprefix("graphferry: ") for entry in log for line in _message(entry).splitlines()][-_LOG_LINES:]


def _message(entry: str) -> str:
    try:
        fields = json.loads(entry)
        return "" if fields["level"] == "info" else f"{fields['message']}\n{fields.get('exception', '')}"
    except (ValueError, TypeError, KeyError):
        return entry


def _search_path() -> str:
    """Ours comes first, since PYTHONPATH may hold the user's own `app` or `engine`."""
    entries: list[str | Path] = [SERVER_ROOT, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    if not (home := Path(__file__).parents[1]).name.endswith("-packages"):  # as after `pip install --target`
        entries.append(home)
    return os.pathsep.join(str(Path(entry).absolute()) for entry in entries)


@atexit.register
def _stop() -> None:
    if _server and _server.owner == os.getpid():
        _server.stop()
        shutil.rmtree(_server.folder, ignore_errors=True)


def _renew_lock() -> None:
    """Another thread may have held it at the fork."""
    global _lock  # noqa: PLW0603
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
