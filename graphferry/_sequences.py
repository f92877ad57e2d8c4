"""A sequence: calls of one model whose state the server keeps. `Sequence` blocks on the methods of `AsyncSequence`."""

from __future__ import annotations

import asyncio
import threading
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

from graphferry._http import Connection, finish
from graphferry._inference import Target, decode, encode
from graphferry._types import Result
from graphferry.errors import (
    GraphferryError,
    ModelError,
    RequestError,
    SequenceLostError,
    UnreachableError,
    bad_request,
)


class AsyncSequence:
    """Get one from `AsyncClient.sequence`. Calls run in the order in which they are made."""

    def __init__(
        self, connection: Connection, reference: str, look_up: Callable[[bool], Awaitable[Target]], id: int | str | None
    ) -> None:
        self._connection, self._reference, self._look_up = connection, reference, look_up
        self.id = uuid.uuid4().hex if id is None else id
        self._target: Target | None = None
        """Set once it has started."""
        self._lock = asyncio.Lock()
        self._is_in_doubt = self._is_closed = False

    async def infer(self, /, *inputs: Any, **named: Any) -> Result:
        """As the client's `infer`, without the state. After an error from the server, the state is as it was."""
        async with self._lock:
            if self._is_closed:
                raise bad_request("The sequence is closed. Open another.")
            if self._target is None:
                return await self._start(inputs, named)
            if self._is_in_doubt:
                detail = (
                    "An earlier call got no reply, so the server may or may not have run it. Open another sequence."
                )
                raise SequenceLostError("sequence_lost", detail)
            result = await self._run(self._target, inputs, named)
            assert result is not None  # the server keeps a sequence on its version
            return result

    async def aclose(self) -> None:
        """Frees the state. If that fails, the server frees it once it has been idle for long enough."""
        async with self._lock:
            was_open, self._is_closed = not self._is_closed and (self._target or self._is_in_doubt), True
            if was_open:
                with suppress(GraphferryError):
                    body = {"model": self._reference, "sequence": {"id": self.id, "end": True}}
                    await self._connection.send("POST", "/infer", json=body)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _start(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> Result:
        """The name may have moved to another version since the client looked it up. A start may be sent twice."""
        target, result = await self._look_up(False), None
        with suppress(RequestError, ModelError):
            result = await self._run(target, inputs, named)
        while result is None:
            result = await self._run(target := await self._look_up(True), inputs, named)
        self._target = target
        return result

    async def _run(self, target: Target, inputs: tuple[Any, ...], named: dict[str, Any]) -> Result | None:
        request = encode(target, inputs, named, {"id": self.id, "start": self._target is None})
        self._is_in_doubt = True
        try:
            reply = await self._connection.send("POST", **request)
        except GraphferryError as error:
            self._is_in_doubt = error.status is None or isinstance(error, UnreachableError)
            raise
        self._is_in_doubt = False
        return decode(target, reply, named)


class Sequence:
    """Get one from `Client.sequence`."""

    def __init__(self, sequence: AsyncSequence) -> None:
        self._sequence, self._lock, self.id = sequence, threading.Lock(), sequence.id

    def infer(self, /, *inputs: Any, **named: Any) -> Result:
        """As the client's `infer`, without the state. After an error from the server, the state is as it was."""
        with self._lock:
            return finish(self._sequence.infer(*inputs, **named))

    def close(self) -> None:
        with self._lock:
            finish(self._sequence.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
