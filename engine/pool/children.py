"""The two ways to start a worker's process: as a new program, or as a fork of one that has PyTorch imported."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress

import orjson

from engine.process.log_forwarder import relay
from engine.process.spawn import reap, spawn_untrusted

_IDLE_SECONDS = 300
"""After this long without a worker, the forkserver leaves."""


class Spawned:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process

    def kill(self) -> None:
        self._process.kill()

    async def wait(self) -> int:
        return await asyncio.to_thread(self._process.wait)


class Forked:
    def __init__(self, job: socket.socket) -> None:
        self._job = job
        self.exit_code = asyncio.create_task(self._read_exit_code())

    def kill(self) -> None:
        with suppress(OSError):
            self._job.shutdown(socket.SHUT_WR)

    async def wait(self) -> int:
        return await asyncio.shield(self.exit_code)

    async def _read_exit_code(self) -> int:
        with self._job, suppress(ConnectionError, ValueError):
            self._job.setblocking(False)
            return int(await asyncio.get_running_loop().sock_recv(self._job, 16))
        return -signal.SIGKILL  # the forkserver has died, and its children with it


class TorchForkserver:
    """The handle on engine/worker/torch_forkserver.py, which starts with the first worker."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._children = 0
        self._idle_timer: asyncio.TimerHandle | None = None

    def fork(self, sockets: list[socket.socket], *arguments: str, cell: str) -> Forked:
        """Like `spawn_untrusted`. It does not wait for the forkserver, which finds the order once it is up."""
        with ExitStack() as lent, ExitStack() as kept:
            for each in sockets:
                lent.enter_context(each)
            ours, theirs = socket.socketpair()
            kept.enter_context(ours)
            lent.enter_context(theirs)
            reading, writing = os.pipe()
            errors = kept.enter_context(os.fdopen(reading, "rb"))
            lent.callback(os.close, writing)
            ours.sendall(orjson.dumps([cell, *arguments]))
            socket.send_fds(self._control(), [b"."], [theirs.fileno(), writing, *(each.fileno() for each in sockets)])
            kept.pop_all()
        relay(errors, "engine.worker.torch_worker")
        child = Forked(ours)
        self._children += 1
        child.exit_code.add_done_callback(self._child_ended)
        return child

    def stop(self) -> None:
        """Its workers end with it."""
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            if not self._children:
                process.kill()
            reap(process)

    def _control(self) -> socket.socket:
        if self._running is None or self._running[0].poll() is not None:
            self.stop()
            control, theirs = socket.socketpair()
            control.setblocking(False)
            self._running = spawn_untrusted("engine.worker.torch_forkserver", [theirs]), control
        return self._running[1]

    def _child_ended(self, _: object) -> None:
        self._children -= 1
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._leave_if_idle)

    def _leave_if_idle(self) -> None:
        if not self._children:
            self.stop()
