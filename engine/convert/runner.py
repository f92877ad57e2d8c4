"""The main process's way to converter processes. It does not import torch."""

from __future__ import annotations

import asyncio
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from engine.convert.revision import revision
from engine.errors import Code, GraphferryError
from engine.processes import crashed, ending, spawn
from engine.store.folder import ModelFolder

ERROR_FILE = "error.json"


class Converters:
    """Runs each job in a process of its own. The template that they fork from starts on demand, and leaves when idle.

    `memo` is a file that keeps the list of operators, so that a restart needs no template to learn it.
    """

    def __init__(self, at_once: int, timeout: float, idle_seconds: float, memo: Path) -> None:
        self._slots = asyncio.Semaphore(at_once)
        self._timeout, self._idle_seconds = timeout, idle_seconds
        self._starting = asyncio.Lock()
        self._template: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._jobs = 0
        self.operators: list[dict[str, Any]] = []
        """The supported operators. Empty until a template has started."""
        self._memo = memo
        with suppress(OSError, ValueError):
            self.operators = orjson.loads(memo.read_bytes()).get(revision(), [])

    async def warm(self) -> socket.socket:
        """The socket to a living template."""
        async with self._starting:
            if self._template is None or self._template[0].poll() is not None:
                self.stop()
                control, theirs = socket.socketpair()
                self._template = spawn("engine.convert.template", [theirs]), control
                try:
                    self.operators = orjson.loads(await _read_line(control))
                except BaseException as error:
                    self.stop()
                    if not isinstance(error, orjson.JSONDecodeError):
                        raise
                    raise GraphferryError(
                        Code.WORKER_CRASHED, "The converter could not start; the server's log says why."
                    ) from None
                with suppress(OSError):
                    self._memo.write_bytes(orjson.dumps({revision(): self.operators}))
                self._rest()
            return self._template[1]

    def stop(self) -> None:
        if self._template:
            process, control = self._template
            self._template = None
            control.close()
            if self._jobs == 0:
                process.kill()
            try:
                process.wait(2)  # it ends its converters first
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    async def run(self, folder: ModelFolder, build: Path) -> None:
        """Converts `folder`'s source into `build`, which is the only place that the converter writes to."""
        build.mkdir()
        self._jobs += 1
        try:
            async with self._slots:
                exit_code = await self._job(folder, build)
        finally:
            self._jobs -= 1
            self._rest()
        if exit_code == 0 and (build / ERROR_FILE).exists():
            raise GraphferryError.from_json(orjson.loads((build / ERROR_FILE).read_bytes()))
        if crashed(exit_code):
            detail = (
                f"The model crashed PyTorch or ONNX Runtime ({ending(exit_code)}). The file may be damaged: "
                "save it again."
            )
            raise GraphferryError(Code.INVALID_MODEL, detail)
        if exit_code != 0:
            how = f" ({ending(exit_code)})" if exit_code else ""
            raise GraphferryError(
                Code.WORKER_CRASHED, f"The converter was stopped{how}, perhaps for lack of memory. Retry."
            )

    async def _job(self, folder: ModelFolder, build: Path) -> int | None:
        control = await self.warm()
        ours, theirs = socket.socketpair()
        try:
            with ours:
                with theirs:
                    ours.sendall(orjson.dumps([str(folder.path), str(build)]))
                    socket.send_fds(control, [b"."], [theirs.fileno()])
                line = await asyncio.wait_for(_read_line(ours), self._timeout)
        except TimeoutError:
            detail = (
                f"The conversion took more than {self._timeout:.0f} s. Use a smaller "
                "example, or raise --convert-timeout."
            )
            raise GraphferryError(Code.LIMIT_EXCEEDED, detail) from None
        except ConnectionError:
            return None
        return int(line) if line else None

    def _rest(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = asyncio.get_running_loop().call_later(self._idle_seconds, self._leave_if_idle)

    def _leave_if_idle(self) -> None:
        if self._jobs == 0 and not self._starting.locked():
            self.stop()


async def _read_line(connection: socket.socket) -> bytes:
    connection.setblocking(False)
    line = b""
    while not line.endswith(b"\n") and (chunk := await asyncio.get_running_loop().sock_recv(connection, 1 << 16)):
        line += chunk
    return line
