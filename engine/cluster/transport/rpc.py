"""Calls in both directions between the server and one actor. Arguments and results are JSON, or plain bytes."""

from __future__ import annotations

import asyncio
import errno
import logging
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import orjson

from engine.errors import Code, GraphferryError, summarise
from engine.process import ipc
from engine.process.ipc import Channel, Message

CALL, RETURN, RAISE, CANCEL, REFUSED = range(64, 69)
"""Message kinds that do not overlap with `ipc`'s. The driver sends REFUSED when an actor cannot be used."""
_BYTES = b"bytes"

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]
OnMessage = Callable[[Message], None]


class LostError(Exception):
    """The actor, its node or the cluster has gone. No request and no model is to blame."""


class Peer:
    """Messages of other kinds go to `on_message`. A call that is cancelled is cancelled at the other end too."""

    def __init__(self, connection: socket.socket, handlers: Handlers, on_message: OnMessage | None = None) -> None:
        self._connection, self._handlers, self._on_message = connection, handlers, on_message
        self._channel = Channel(connection, self._received, self.close)
        self._call_ids = count(1)
        self._outgoing: dict[int, asyncio.Future[Message | None]] = {}
        self._incoming: dict[int, asyncio.Task[None]] = {}
        self.closed = asyncio.Event()
        self.refusal = ""
        """Why the other end could not be used at all, if that is why it closed."""

    async def call(self, name: str, *arguments: Any) -> Any:
        if self.closed.is_set():
            raise LostError(self.refusal)
        call_id = next(self._call_ids) % 2**32
        self._outgoing[call_id] = asyncio.get_running_loop().create_future()
        self.send(ipc.plain(CALL, call_id, name.encode(), orjson.dumps(arguments)))
        try:
            reply = await self._outgoing[call_id]
        except asyncio.CancelledError:
            self.send(ipc.plain(CANCEL, call_id))
            raise
        finally:
            del self._outgoing[call_id]
        if reply is None:
            raise LostError(self.refusal)
        if reply.kind == RAISE:
            raise reply.error()
        return reply.payload if reply.label == _BYTES else orjson.loads(reply.payload)

    def tell(self, name: str, *arguments: Any) -> None:
        """A call whose result nobody waits for."""
        self.send(ipc.plain(CALL, next(self._call_ids) % 2**32, name.encode(), orjson.dumps(arguments)))

    def send(self, buffers: list[Any]) -> None:
        """Everything sent in one turn of the event loop shares a Ray call."""
        if not self.closed.is_set():
            self._channel.send_soon(buffers)

    def close(self) -> None:
        if self.closed.is_set():
            return
        self.closed.set()
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # the channel then finds its end, and closes it
        for task in self._incoming.values():
            task.cancel()
        for future in self._outgoing.values():
            if not future.done():
                future.set_result(None)

    def _received(self, message: Message) -> None:
        kind, call_id = message.kind, message.id
        if self.closed.is_set():
            return
        if kind == CALL:
            self._incoming[call_id] = asyncio.create_task(self._answer(message))
            self._incoming[call_id].add_done_callback(lambda _: self._incoming.pop(call_id))
        elif kind in (RETURN, RAISE):
            if (future := self._outgoing.get(call_id)) and not future.done():
                future.set_result(message)
        elif kind == CANCEL:
            if task := self._incoming.get(call_id):
                task.cancel()
        elif kind == REFUSED:
            self.refusal = bytes(message.payload).decode()
        elif self._on_message:
            self._on_message(message)

    async def _answer(self, call: Message) -> None:
        try:
            result = await self._handlers[call.label.decode()](*orjson.loads(call.payload))
        except LostError:
            return
        except Exception as error:
            self.send(ipc.plain(RAISE, call.id, b"", orjson.dumps(_explained(error).to_json())))
        else:
            label, payload = (_BYTES, result) if isinstance(result, bytes) else (b"", orjson.dumps(result))
            self.send(ipc.plain(RETURN, call.id, label, payload))


def _explained(error: Exception) -> GraphferryError:
    if isinstance(error, GraphferryError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return GraphferryError(Code.STORE_FULL, "A node's disk is full. Free space there, or lower --ray-cache-mb.")
    logging.getLogger("graphferry").error("A call between the server and a node failed", exc_info=error)
    cause = error.strerror if isinstance(error, OSError) else summarise(error)
    return GraphferryError(Code.INTERNAL_ERROR, f"A node failed: {cause}. Its log in Ray says more.")
