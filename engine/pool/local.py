"""The pool's handle on a worker process on this machine."""

from __future__ import annotations

import asyncio
import os
import socket
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, suppress

from engine.errors import Code, GraphferryError
from engine.pool import wire
from engine.pool.devices import Share
from engine.pool.wire import Channel, Message
from engine.processes import crashed, ending, spawn

_MOST_SESSIONS = 128


class LocalWorker:
    """`cache_bytes` bounds the total size of the model files that it keeps loaded."""

    def __init__(self, share: Share, cache_bytes: int, on_answer: Callable[[LocalWorker, Message], None]) -> None:
        self.share = share
        self._cache_bytes, self._on_answer = cache_bytes, on_answer
        self._loaded: OrderedDict[bytes, int] = OrderedDict()
        self._started: asyncio.Future[Message | None] = asyncio.get_running_loop().create_future()
        self._closed = asyncio.Event()
        self._verdict: GraphferryError | None = None
        self._last_model = b""
        self._channel = Channel(self._received, self._lost)
        self._connection, messages = socket.socketpair()
        self._descriptors, descriptors = socket.socketpair()
        self._process = spawn("engine.pool.worker", [messages, descriptors], share.device, str(share.threads))

    async def started(self) -> None:
        """Waits until it has run a model on its device, or raises the reason why it cannot."""
        await self._channel.open(self._connection)
        first = await self._started
        if first is None or first.kind == wire.FAILED:
            exit_code = await self.stop()
            detail = f"A worker on {self.share.device} ended as it started ({ending(exit_code)})."
            raise first.error() if first else GraphferryError(Code.DEVICE_UNAVAILABLE, detail)

    async def ended(self) -> GraphferryError:
        """Waits for its end, and gives the error for the request that it was running."""
        await self._closed.wait()
        exit_code = await self.stop()
        if crashed(exit_code):
            return GraphferryError(
                Code.MODEL_FAILED, f"The model crashed ONNX Runtime on this input ({ending(exit_code)})."
            )
        detail = (
            f"The worker was stopped ({ending(exit_code)}), perhaps for lack of memory. It is being replaced; retry."
        )
        return self._verdict or GraphferryError(Code.WORKER_CRASHED, detail)

    def kill(self, verdict: GraphferryError | None = None) -> None:
        self._verdict = self._verdict or verdict
        self._process.kill()

    async def stop(self) -> int:
        self.kill()
        self._descriptors.close()
        return await asyncio.to_thread(self._process.wait)

    def holds(self, model: bytes) -> bool:
        return model in self._loaded

    def run(self, request: Message) -> None:
        if request.label not in self._loaded:
            self._load(request.label)
        if request.label in self._loaded:
            self._loaded.move_to_end(request.label)
        self._last_model = request.label
        self._channel.send(request)

    def forget(self, model: bytes) -> None:
        if self._loaded.pop(model, None) is not None:
            self._channel.send(Message(wire.FORGET, 0, model))

    def _load(self, model: bytes) -> None:
        try:
            with open(model + b"/model.onnx", "rb") as file, ExitStack() as stack:  # noqa: PTH123
                files = [file]
                with suppress(FileNotFoundError):
                    files.append(stack.enter_context(open(model + b"/model.onnx.data", "rb")))  # noqa: PTH123
                size = sum(os.fstat(each.fileno()).st_size for each in files)
                socket.send_fds(self._descriptors, [b"."], [each.fileno() for each in files])
        except FileNotFoundError:
            raise GraphferryError(Code.MODEL_NOT_FOUND, "The model was deleted while this request waited.") from None
        except OSError as error:
            if isinstance(error, ConnectionError) or self._closed.is_set():
                return  # the worker has just died, and the request is queued again once that is noticed
            raise GraphferryError(Code.INTERNAL_ERROR, f"The model cannot be read: {error.strerror}.") from None
        while self._loaded and (
            len(self._loaded) >= _MOST_SESSIONS or sum(self._loaded.values()) + size > self._cache_bytes
        ):
            self.forget(next(iter(self._loaded)))
        self._loaded[model] = size
        self._channel.send(Message(wire.LOAD, 0, model))

    def _received(self, message: Message) -> None:
        if not self._started.done():
            self._started.set_result(message)
            return
        if message.kind == wire.FAILED and message.label:  # it could not load the model; the next request tries again
            self.forget(self._last_model)
        self._on_answer(self, message)

    def _lost(self) -> None:
        if not self._started.done():
            self._started.set_result(None)
        self._closed.set()
