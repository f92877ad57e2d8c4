"""Starts a worker's process, either as a new program or as a fork of its backend's forkserver."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress

import orjson

from engine.backends.base import Backend
from engine.process.spawn import forward_to_log, reap, spawn_untrusted

_IDLE_SECONDS = 300
"""After this long without a worker, a forkserver exits."""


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


class Launcher:
    """Starts the worker processes of any backend."""

    def __init__(self) -> None:
        self._forkservers: dict[str, _Forkserver] = {}

    def start(self, backend: Backend, sockets: list[socket.socket], device: str, sandbox: str) -> Spawned | Forked:
        """Closes `sockets` in this process."""
        if not (module := backend.forkserver_module):
            return Spawned(spawn_untrusted(backend.worker_module, sockets, device, sandbox=sandbox))
        forkserver = self._forkservers.setdefault(module, _Forkserver(module, backend.worker_module))
        return forkserver.fork(sockets, device, sandbox)

    def stop(self) -> None:
        for forkserver in self._forkservers.values():
            forkserver.stop()


class _Forkserver:
    """The handle on a forkserver process, which starts when its first worker is needed."""

    def __init__(self, module: str, worker_module: str) -> None:
        self._module, self._worker_module = module, worker_module
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._children = 0
        self._idle_timer: asyncio.TimerHandle | None = None

    def fork(self, sockets: list[socket.socket], device: str, sandbox: str) -> Forked:
        """Does not wait for the forkserver to start: the request stays in its socket until then."""
        with ExitStack() as sent, ExitStack() as kept:
            for each in sockets:
                sent.enter_context(each)
            ours, theirs = socket.socketpair()
            kept.enter_context(ours)
            sent.enter_context(theirs)
            reading, writing = os.pipe()
            errors = kept.enter_context(os.fdopen(reading, "rb"))
            sent.callback(os.close, writing)
            ours.sendall(orjson.dumps([sandbox, device]))
            socket.send_fds(self._control(), [b"."], [theirs.fileno(), writing, *(each.fileno() for each in sockets)])
            kept.pop_all()
        forward_to_log(errors, self._worker_module)
        child = Forked(ours)
        self._children += 1
        child.exit_code.add_done_callback(self._on_child_exit)
        return child

    def stop(self) -> None:
        """Its workers exit with it."""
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
            self._running = spawn_untrusted(self._module, [theirs]), control
        return self._running[1]

    def _on_child_exit(self, _: object) -> None:
        self._children -= 1
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._stop_if_idle)

    def _stop_if_idle(self) -> None:
        if not self._children:
            self.stop()
