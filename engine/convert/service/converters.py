"""The main process's way to converter processes. It does not import torch."""

from __future__ import annotations

import asyncio
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from engine.convert.revision import revision
from engine.convert.service.prestart import Template, start_template
from engine.convert.service.validate_artifacts import DISK_FULL_EXIT, check_build, check_folder, check_growth
from engine.errors import Code, GraphferryError, disk_full
from engine.process.spawn import crashed, describe_exit, reap
from engine.settings import EngineSettings
from engine.store.checksums import write_checksums
from engine.store.folder import ModelFolder

_CHECK_SECONDS, _DYING_SECONDS = 0.5, 10


class Converters:
    """Runs each job in a process of its own. The template that they fork from starts on demand, and leaves when idle.

    `memo` is a file that keeps the list of operators, so that a restart needs no template to learn it.
    """

    def __init__(self, settings: EngineSettings, memo: Path) -> None:
        self._settings = settings
        self._slots = asyncio.Semaphore(settings.conversions)
        self._starting = asyncio.Lock()
        self._template: Template | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._jobs = 0
        self.operators: list[dict[str, Any]] = []
        """The supported operators. Empty until a template has started, and after one has failed to."""
        self._memo = memo
        with suppress(OSError, ValueError):
            self.operators = orjson.loads(memo.read_bytes()).get(revision(), [])

    async def warm(self) -> socket.socket:
        """The socket to a living template."""
        async with self._starting:
            if self._template is None or self._template[0].poll() is not None:
                self.stop()
                self._template = process, control = start_template(self._settings)
                try:
                    self.operators = orjson.loads(await _read_line(control))
                except BaseException as error:
                    process.kill()  # it has no converters yet, and would not notice its socket close
                    self.stop()
                    if not isinstance(error, orjson.JSONDecodeError):
                        raise
                    self.operators = []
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
            reap(process)  # it ends its converters first

    def check_room(self) -> None:
        if self._is_full():
            limit = self._settings.max_conversion_queue
            detail = f"{limit} conversions are waiting already. Retry, or raise --max-conversion-queue."
            raise GraphferryError(Code.OVERLOADED, detail)

    def _is_full(self) -> bool:
        return self._jobs >= self._settings.conversions + self._settings.max_conversion_queue

    async def run(self, folder: ModelFolder, build: Path) -> None:
        """Converts `folder`'s source into `build`."""
        await self.convert(folder, build)
        await asyncio.to_thread(check_build, build)
        await asyncio.to_thread(write_checksums, build)

    async def convert(self, folder: ModelFolder, build: Path) -> None:
        """The converter's part alone. A cluster's node leaves the checks and checksums to the server."""
        await self.run_task("engine.convert.cpu_cache:convert_and_prepare", folder.path, build)

    async def run_task(self, function: str, source: Path, output: Path, *arguments: Any) -> None:
        """Calls `module:function` with the other arguments, in a converter that can reach only those two folders.

        `output` is made here, and is the only place that it can write to. Cancelling this kills the converter.
        """
        self.check_room()
        output.mkdir()
        self._jobs += 1
        try:
            async with self._slots:
                order = orjson.dumps([function, str(source.resolve()), str(output.resolve()), arguments])
                exit_code = await self._job(order, output)
        finally:
            self._jobs -= 1
            self._rest()
        if exit_code != 0:
            raise _stopped(exit_code)
        await asyncio.to_thread(check_folder, output, self._settings)

    async def _job(self, order: bytes, output: Path) -> int | None:
        control = await self.warm()
        ours, theirs = socket.socketpair()
        with ours:
            try:
                with theirs:
                    ours.sendall(order)
                    socket.send_fds(control, [b"."], [theirs.fileno()])
                line = await self._watch(ours, output)
            except ConnectionError:
                return None
        return int(line) if line else None

    async def _watch(self, job: socket.socket, output: Path) -> bytes:
        """The template's answer. However this ends, the converter has ended first."""
        answer = asyncio.create_task(_read_line(job))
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
                job.shutdown(socket.SHUT_WR)
                await asyncio.wait_for(answer, _DYING_SECONDS)

    def _rest(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = asyncio.get_running_loop().call_later(self._settings.converter_idle, self._leave_if_idle)

    def _leave_if_idle(self) -> None:
        if self._jobs == 0 and not self._starting.locked():
            self.stop()


def _stopped(exit_code: int | None) -> GraphferryError:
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
