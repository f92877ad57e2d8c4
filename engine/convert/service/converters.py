"""The server's side of conversion: queues tasks, starts the forkserver and enforces limits. It imports no torch."""

from __future__ import annotations

import asyncio
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from engine.convert.revision import revision
from engine.convert.service.prestart import Forkserver, start_forkserver
from engine.convert.service.validate_artifacts import DISK_FULL_EXIT, check_build, check_folder, check_growth
from engine.errors import Code, GraphferryError, disk_full
from engine.process.spawn import crashed, describe_exit, reap
from engine.settings import EngineSettings
from engine.store.checksums import write_checksums
from engine.store.folder import ModelFolder

_CHECK_SECONDS, _KILL_SECONDS = 0.5, 10


class Converters:
    """Runs each task in its own process, forked from a forkserver that starts on demand and exits when idle.

    `operators_file` caches the list of supported operators, so that a restart needs no forkserver to get it.
    """

    def __init__(self, settings: EngineSettings, operators_file: Path) -> None:
        self._settings = settings
        self._slots = asyncio.Semaphore(settings.conversions)
        self._starting = asyncio.Lock()
        self._forkserver: Forkserver | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._tasks = 0
        self.operators: list[dict[str, Any]] = []
        """The supported operators. Empty until a forkserver has started, and after one has failed to start."""
        self._operators_file = operators_file
        with suppress(OSError, ValueError):
            self.operators = orjson.loads(operators_file.read_bytes()).get(revision(), [])

    async def warm(self) -> socket.socket:
        """Starts the forkserver if it is not running, and returns its control socket."""
        async with self._starting:
            if self._forkserver is None or self._forkserver[0].poll() is not None:
                self.stop()
                self._forkserver = process, control = start_forkserver(self._settings)
                try:
                    self.operators = orjson.loads(await _read_line(control))
                except BaseException as error:
                    process.kill()  # it has no converters yet, and would not notice that its socket closed
                    self.stop()
                    if not isinstance(error, orjson.JSONDecodeError):
                        raise
                    self.operators = []
                    raise GraphferryError(
                        Code.WORKER_CRASHED, "The converter could not start; the server's log says why."
                    ) from None
                with suppress(OSError):
                    self._operators_file.write_bytes(orjson.dumps({revision(): self.operators}))
                self._restart_idle_timer()
            return self._forkserver[1]

    def stop(self) -> None:
        if self._forkserver:
            process, control = self._forkserver
            self._forkserver = None
            control.close()
            if self._tasks == 0:
                process.kill()
            reap(process)  # it kills its converters before it exits

    def check_room(self) -> None:
        if self._is_full():
            limit = self._settings.max_conversion_queue
            detail = f"{limit} conversions are waiting already. Retry, or raise --max-conversion-queue."
            raise GraphferryError(Code.OVERLOADED, detail)

    def _is_full(self) -> bool:
        return self._tasks >= self._settings.conversions + self._settings.max_conversion_queue

    async def run(self, folder: ModelFolder, build: Path) -> None:
        """Converts `folder`'s source into `build`, then validates the result and writes its checksums."""
        await self.convert(folder, build)
        await asyncio.to_thread(check_build, build)
        await asyncio.to_thread(write_checksums, build)

    async def convert(self, folder: ModelFolder, build: Path) -> None:
        """Only converts. A cluster's node calls this, and leaves validation and checksums to the server."""
        await self.run_task("engine.convert.build:build", folder.path, build)

    async def run_task(self, function: str, source: Path, output: Path, *arguments: Any) -> None:
        """Calls `module:function(source, output, *arguments)` in a converter that can access only those two folders.

        `output` is created here, and is the only writable place. Cancelling this call kills the converter.
        """
        self.check_room()
        output.mkdir()
        self._tasks += 1
        try:
            async with self._slots:
                message = orjson.dumps([function, str(source.resolve()), str(output.resolve()), arguments])
                exit_code = await self._submit(message, output)
        finally:
            self._tasks -= 1
            self._restart_idle_timer()
        if exit_code != 0:
            raise _exit_error(exit_code)
        await asyncio.to_thread(check_folder, output, self._settings)

    async def _submit(self, message: bytes, output: Path) -> int | None:
        control = await self.warm()
        ours, theirs = socket.socketpair()
        with ours:
            try:
                with theirs:
                    ours.sendall(message)
                    socket.send_fds(control, [b"."], [theirs.fileno()])
                line = await self._watch(ours, output)
            except ConnectionError:
                return None
        return int(line) if line else None

    async def _watch(self, connection: socket.socket, output: Path) -> bytes:
        """Returns the exit code that the forkserver sends. The converter has ended when this returns or raises."""
        answer = asyncio.create_task(_read_line(connection))
        try:
            async with asyncio.timeout(self._settings.convert_timeout):
                while not (await asyncio.wait([answer], timeout=_CHECK_SECONDS))[0]:
                    await asyncio.to_thread(check_growth, output, self._settings)
            return answer.result()
        except TimeoutError:
            detail = (
                f"The conversion took more than {self._settings.convert_timeout:.0f} s. Use a smaller "
                "example, or raise --convert-timeout."
            )
            raise GraphferryError(Code.LIMIT_EXCEEDED, detail) from None
        finally:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
                await asyncio.wait_for(answer, _KILL_SECONDS)

    def _restart_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = asyncio.get_running_loop().call_later(self._settings.converter_idle, self._stop_if_idle)

    def _stop_if_idle(self) -> None:
        if self._tasks == 0 and not self._starting.locked():
            self.stop()


def _exit_error(exit_code: int | None) -> GraphferryError:
    if exit_code == DISK_FULL_EXIT:
        return disk_full()
    if crashed(exit_code):
        how = describe_exit(exit_code)
        detail = f"The model crashed PyTorch or ONNX Runtime ({how}). The file may be damaged: save it again."
        return GraphferryError(Code.INVALID_MODEL, detail)
    how = f" ({describe_exit(exit_code)})" if exit_code else ""
    return GraphferryError(Code.WORKER_CRASHED, f"The converter was stopped{how}, perhaps for lack of memory. Retry.")


async def _read_line(connection: socket.socket) -> bytes:
    connection.setblocking(False)
    line = b""
    while not line.endswith(b"\n") and (chunk := await asyncio.get_running_loop().sock_recv(connection, 1 << 16)):
        line += chunk
    return line
