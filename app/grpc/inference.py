"""`ModelInfer` and `ModelStreamInfer`."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from app.dataplane.codecs.oip_grpc import wire
from app.dataplane.codecs.oip_grpc.messages import message_class
from app.dataplane.types import RequestMeta
from app.errors import shutting_down
from app.grpc.calls import Call, detail_of
from app.telemetry.access_log import RequestContext
from engine.errors import GraphferryError

_MAX_IN_FLIGHT = 256
"""A stream is not read while this many of its requests are unanswered."""
_INFER_RESPONSE = 2
_FINAL = message_class("ModelInferResponse")(
    parameters={"triton_final_response": message_class("InferParameter")(bool_param=True)}
)
"""Triton marks a request's last response on a stream like this. Here every request has exactly one."""
_FINAL_BYTES = _FINAL.SerializeToString()
_Answer = tuple[bytes, GraphferryError | None]


async def infer(call: Call, body: bytes, context: RequestContext) -> Sequence[Any]:
    """The buffers of a `ModelInferResponse`. gRPC cancels the task when the client leaves or its deadline passes."""
    reply = await call.calls.dataplane.infer(RequestMeta("grpc", key=call.key), body, context)
    if isinstance(reply, GraphferryError):
        raise GraphferryError(reply.code, reply.detail)  # requests share errors, so a traceback would pile up on it
    return reply.parts


class InferenceStream:
    """Runs a stream's requests together, except those of one sequence, and answers in the order of the requests."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._answers: asyncio.Queue[asyncio.Task[_Answer] | None] = asyncio.Queue()
        self._room = asyncio.Semaphore(_MAX_IN_FLIGHT)
        self._latest: dict[str, asyncio.Task[Any]] = {}
        """The last unfinished request of each sequence."""

    async def run(self) -> None:
        """Raises the error that the stream is to end with, if any."""
        call, reader = self._call, asyncio.create_task(self._read())
        ends_at_error = call.headers.get("triton_grpc_error") == b"true"

        def stop_reading(_: object) -> None:
            reader.cancel()

        call.calls.draining.add_done_callback(stop_reading)
        reader.add_done_callback(lambda _: self._answers.put_nowait(None))
        try:
            while task := await self._answers.get():
                message, error = await task
                if error and ends_at_error:
                    raise error
                await call.context.write(message)
                self._room.release()
            if reader.cancelled():
                raise shutting_down()
            reader.result()
        finally:
            call.calls.draining.remove_done_callback(stop_reading)
            reader.cancel()
            while not self._answers.empty():
                if task := self._answers.get_nowait():
                    task.cancel()

    async def _read(self) -> None:
        while await self._room.acquire() and isinstance(body := await self._call.context.read(), bytes):
            self._answers.put_nowait(asyncio.create_task(self._answer(body)))

    async def _answer(self, body: bytes) -> _Answer:
        request_id, sequence, task = "", "", asyncio.current_task()
        assert task
        try:
            with self._call.request() as (context, reservation):
                parts = wire.split_request(body)
                request_id = parts.id
                self._call.hold(reservation, body)
                # Decoding may be put off, for a large message or a rebuild, and a later request could overtake it.
                if sequence := str(wire.read_head(parts.head)[2].get("sequence_id") or ""):
                    earlier, self._latest[sequence] = self._latest.get(sequence), task
                    if earlier:
                        await asyncio.wait([earlier])
                response = await infer(self._call, body, context)
            return b"".join(wire.field(_INFER_RESPONSE, [*response, _FINAL_BYTES])), None
        except GraphferryError as error:
            failure = message_class("ModelStreamInferResponse")(error_message=detail_of(error), infer_response=_FINAL)
            failure.infer_response.id = request_id
            return failure.SerializeToString(), GraphferryError(error.code, error.detail)
        finally:
            if self._latest.get(sequence) is task:
                del self._latest[sequence]
