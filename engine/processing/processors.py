"""A frontend's processors: sandboxed processes that start on demand, and exit when they have been idle."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from engine.errors import Code, GraphferryError
from engine.process import ipc
from engine.process.spawn import reap, spawn_untrusted
from engine.resources import usable_cores
from engine.sandbox.enter import sandbox_spec
from engine.settings import EngineSettings

_MAX_PROCESSES = 8
_MAX_FILES = 16
"""The tokenizers that one process keeps."""
_IDLE_SECONDS, _JOB_SECONDS = 120, 30
_SHORT_QUEUE = 128
_STOPPED = "The process that reads text and images was stopped, perhaps by this input or for lack of memory. Retry."


@dataclass(eq=False)
class _Job:
    values: Mapping[str, Any]
    metadata: Any
    file: Path | None
    reply: asyncio.Future[ipc.Message | GraphferryError]
    arrived: float = field(default_factory=time.monotonic)

    def finish(self, reply: ipc.Message | GraphferryError) -> None:
        if not self.reply.done():
            self.reply.set_result(reply)


class Processors:
    """Text and images have separate processes, so that a sentence never waits behind a large photograph."""

    def __init__(self, kind: Literal["text", "images"], settings: EngineSettings) -> None:
        self.kind, self.settings = kind, settings
        self._max_processes = min(usable_cores(), _MAX_PROCESSES)
        self._waiting: deque[_Job] = deque()
        self._all: set[_Processor] = set()
        self._idle: list[_Processor] = []
        self.starting: _Processor | None = None
        self._bytes = 0

    async def call(self, values: Mapping[str, Any], metadata: Any, size: int, file: Path | None = None) -> Any:
        """Gives the values of the reply. `size` is the memory that the request holds, and `file` is a tokenizer.

        Cancelling leaves a running job to finish, which is quicker than starting another process.
        """
        self._check_room(size)
        job = _Job(values, metadata, file, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        self._bytes += size
        try:
            self._dispatch()
            reply = await job.reply
        finally:
            self._bytes -= size
            if job in self._waiting:
                self._waiting.remove(job)
        if isinstance(reply, GraphferryError):
            raise reply
        if reply.kind == ipc.FAILED:
            raise reply.error()
        return reply.values()[0]

    def stop(self) -> None:
        self._waiting.clear()
        for processor in list(self._all):
            processor.stop()

    def _check_room(self, size: int) -> None:
        settings, count = self.settings, len(self._waiting)
        is_slow = count >= _SHORT_QUEUE and time.monotonic() - self._waiting[0].arrived > settings.max_queue_seconds
        if count and (is_slow or count >= settings.max_queue or self._bytes + size > settings.max_queue_mb << 20):
            raise GraphferryError(
                Code.OVERLOADED,
                f"{count} requests are waiting for their {self.kind} to be read. "
                "Retry shortly, or raise --max-queue, --max-queue-mb and --max-queue-seconds.",
            )

    def _dispatch(self) -> None:
        while self._waiting and self._idle:
            self._idle.pop().run(self._waiting.popleft())
        if self._waiting and not self.starting and len(self._all) < self._max_processes:
            try:
                self.starting = _Processor(self)
            except OSError:  # out of descriptors, processes or memory, which may pass
                self._fail_if_none_left()
            else:
                self._all.add(self.starting)

    def on_idle(self, processor: _Processor) -> None:
        if processor is self.starting:
            self.starting = None
        self._idle.append(processor)
        self._dispatch()

    def on_exit(self, processor: _Processor) -> None:
        self._all.remove(processor)
        if processor in self._idle:
            self._idle.remove(processor)
        if processor is self.starting:
            self.starting = None
            self._fail_if_none_left()
        else:
            self._dispatch()

    def _fail_if_none_left(self) -> None:
        detail = f"The process that reads {self.kind} could not start; the server's log may say why. Retry."
        while self._waiting and not self._all:
            self._waiting.popleft().finish(GraphferryError(Code.WORKER_CRASHED, detail))


class _Processor:
    def __init__(self, owner: Processors) -> None:
        ours, theirs = socket.socketpair()
        sandbox = sandbox_spec(owner.settings, Path(os.devnull), "cpu")
        self._process = spawn_untrusted("engine.processing.process", [theirs], owner.kind, sandbox=sandbox)
        self._channel = ipc.Channel(ours, self._on_message, self.stop, owner.settings.max_output_mb << 20)
        self._owner, self._has_stopped = owner, False
        self._job: _Job | None = None
        self._files: dict[str, None] = {}
        """The tokenizers that it has, least recently used first."""
        self._timer = asyncio.get_running_loop().call_later(_JOB_SECONDS, self._on_timeout)

    def run(self, job: _Job) -> None:
        self._job, values, path, evicted = job, job.values, str(job.file), None
        self._restart_timer(_JOB_SECONDS)
        if job.file:
            if path not in self._files:
                try:
                    values = {**values, "file": np.fromfile(path, np.uint8)}
                except OSError:
                    self._finish(GraphferryError(Code.MODEL_NOT_FOUND, "The model was deleted during the request."))
                    return
            self._files[path] = self._files.pop(path, None)
            if len(self._files) > _MAX_FILES:
                del self._files[evicted := next(iter(self._files))]
        self._channel.send(ipc.tensors(ipc.RUN, 0, b"", values, (job.metadata, path, evicted)))

    def stop(self) -> None:
        if self._has_stopped:
            return
        self._has_stopped = True
        self._timer.cancel()
        self._process.kill()
        reap(self._process)
        if self._job:
            self._job.finish(GraphferryError(Code.WORKER_CRASHED, _STOPPED))
        self._owner.on_exit(self)

    def _on_message(self, message: ipc.Message) -> None:
        if not self._has_stopped and (self._job or self._owner.starting is self):
            self._finish(message)

    def _finish(self, reply: ipc.Message | GraphferryError) -> None:
        job, self._job = self._job, None
        if job:
            job.finish(reply)
        self._restart_timer(_IDLE_SECONDS)
        self._owner.on_idle(self)

    def _restart_timer(self, seconds: float) -> None:
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._on_timeout)

    def _on_timeout(self) -> None:
        if self._job:
            detail = f"Reading the {self._owner.kind} took more than {_JOB_SECONDS} s. Send less, or simpler input."
            self._job.finish(GraphferryError(Code.LIMIT_EXCEEDED, detail))
        self.stop()
