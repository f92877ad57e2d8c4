"""One inference, from its body to its reply, for either protocol and however it arrived.

The usual request is answered by callbacks alone: a task would cost more than a small model does.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from app.dataplane.build_guard import BuildGuard
from app.dataplane.codecs.compression import compress, expand
from app.dataplane.codecs.templates import ReplyStencil, RequestStencil, cut_reply, cut_request
from app.dataplane.memory_budget import MemoryBudget, Reservation
from app.dataplane.offload import CodecProcess, dialects
from app.dataplane.shedding import Shedding
from app.dataplane.types import EncodedResponse, InferRequest, NeedsOffloadError, RequestMeta
from app.http.errors import refusal
from app.settings import HttpLimits
from engine.errors import Code, GraphferryError
from engine.logs import REQUEST_ID
from engine.scheduler.types import BatchKey, InferResult, Outcome, PendingRequest, Runner, measure
from engine.store.reader import StoreReader
from engine.tensors.ports import Datum

_FIRST_STENCIL = 4
"""The request of a connection from which stencils are first cut."""


class DataPlane:
    """What a front needs for inference."""

    def __init__(self, store: StoreReader, runner: Runner, config: HttpLimits, build_guard: BuildGuard) -> None:
        self.store, self.runner, self.config, self.build_guard = store, runner, config, build_guard
        self.dialects, self.codecs = dialects(config), CodecProcess(store, config)
        self.buffers, self.shedding = MemoryBudget(config.max_buffered_mb), Shedding()


class InferenceHandler:
    """Takes requests with one envelope, one at a time.

    `respond` is called once for each, perhaps before `start` returns. After `cancel`, a refusal may still come.
    """

    __slots__ = (
        "_changes", "_dialect", "_footprint", "_inference", "_job", "_misses", "_model_id", "_reader", "_respond",
        "_shedding", "_style", "_task", "_writer", "envelope", "request_id", "timing",
    )  # fmt: skip

    def __init__(self, inference: DataPlane, envelope: RequestMeta, respond: Callable[[EncodedResponse], None]) -> None:
        self._inference, self.envelope, self._respond = inference, envelope, respond
        self._dialect, self._shedding = inference.dialects[envelope.dialect], inference.shedding
        self.request_id, self._model_id = b"", ""
        self.timing: tuple[float, float] | None = None
        """Of the latest request, if it ran: its seconds in the queue and in a worker."""
        self._job: PendingRequest | None = None
        self._task: asyncio.Task[None] | None = None
        self._style: Any = None
        self._reader: RequestStencil | None = None
        self._writer: tuple[Any, ReplyStencil | None] = None, None
        """The style that a stencil was sought for, and that stencil."""
        self._footprint: BatchKey | None = None
        self._changes = self._misses = 0

    def start(self, body: bytes) -> None:
        if self._shedding.full and (shed := self.early_refusal(body)):
            self.shed(shed)
            return
        reader, store = self._reader, self._inference.store
        try:
            if reader and self._changes == store.changes[0] and (inputs := reader.read(body)):
                self._submit(reader.call, inputs, self._footprint)
            else:
                call = self._decode(body)
                self._submit(call, call.inputs)
        except NeedsOffloadError:
            self._task = asyncio.create_task(self._start_slowly(body))
        except Exception as error:
            self.refuse(error)

    def early_refusal(self, body: bytes) -> EncodedResponse | None:
        """If the queue is sure to be full. The start of the body will do."""
        try:
            model = self._dialect.guess_model(self._inference.store, self.envelope, body)
        except GraphferryError:
            return None  # decoding says what is wrong
        return self._shedding.refusal(model.id, v2=self.envelope.dialect == "v2") if model else None

    def shed(self, reply: EncodedResponse) -> None:
        self.timing = None
        self._shedding.send(self._respond, reply)

    def refuse(self, error: Exception) -> None:
        token = REQUEST_ID.set(self.request_id.decode())
        self.timing, reply = None, refusal(error, v2=self.envelope.dialect == "v2")
        REQUEST_ID.reset(token)
        (self.shed if reply.status == HTTPStatus.SERVICE_UNAVAILABLE else self._respond)(reply)

    def _decode(self, body: bytes) -> InferRequest:
        if self.envelope.coding:
            raise NeedsOffloadError
        store = self._inference.store
        changes = store.changes[0]
        call = self._dialect.decode(store, self.envelope, body, True)
        if self._inference.build_guard.holds(call.model):
            raise NeedsOffloadError
        if self._reader and changes != self._changes:
            self._reader, self._misses = None, 0
        self._misses += 1
        if self._misses >= _FIRST_STENCIL and self._misses.bit_count() == 1:  # ever more rarely, if they do not help
            self._reader = cut_request(
                call, body, lambda other: self._dialect.decode(store, self.envelope, other, False)
            )
            self._changes, self._footprint = changes, measure(call.model.servable, call.inputs, call.outputs)
        return call

    def cancel(self) -> None:
        if self._job:
            self._inference.runner.cancel(self._job)
            self._shedding.count_places(self._model_id, 1)
        if self._task:
            self._task.cancel()

    async def _start_slowly(self, body: bytes) -> None:
        envelope, inference = self.envelope, self._inference
        claim = Reservation(inference.buffers)
        try:
            claim.hold(len(body))
            if envelope.coding:
                body = await asyncio.to_thread(expand, body, envelope.coding, inference.config.max_body_mb)
                claim.hold(len(body))
            call = await self._decode_slowly(body)
            while inference.build_guard.holds(call.model):
                await inference.build_guard.usable(call.model, call.timeout)
                call = await self._decode_slowly(body)  # for the new build
            self._submit(call, call.inputs)
        except Exception as error:
            self.refuse(error)
        finally:
            claim.hold(0)

    async def _decode_slowly(self, body: bytes) -> InferRequest:
        try:
            return self._dialect.decode(self._inference.store, self.envelope, body, True)
        except NeedsOffloadError:
            return await self._inference.codecs.decode(self.envelope, body)

    def _submit(self, call: InferRequest, inputs: dict[str, Datum], footprint: BatchKey | None = None) -> None:
        model, self._style = call.model, call.style
        job = PendingRequest(model.servable, inputs, call.outputs, self._answered, call.timeout, footprint)
        self._job, self._model_id = job, model.id
        if self._shedding.full:
            self._shedding.count_places(model.id, -1)
        try:
            self._inference.runner.submit(job)
        except GraphferryError as error:
            self._answered(error)

    def _answered(self, outcome: Outcome) -> None:
        self._job, (style, writer) = None, self._writer
        if self._shedding.full:
            self._shedding.count_places(self._model_id, 1)
        if not isinstance(outcome, InferResult):
            if outcome.code == Code.OVERLOADED:
                self._shedding.was_refused(self._model_id, outcome)
            self.refuse(outcome)
            return
        self.timing = outcome.waited, outcome.ran
        try:
            reply = (writer and style is self._style and writer.write(outcome)) or self._encode(outcome)
        except NeedsOffloadError:
            self._task = asyncio.create_task(self._answer_slowly(outcome))
        except Exception as error:
            self.refuse(error)
        else:
            self._respond(reply)

    def _encode(self, answer: InferResult) -> EncodedResponse:
        if self.envelope.reply_coding:
            raise NeedsOffloadError
        style = self._style
        if self._reader and style is self._reader.call.style and style is not self._writer[0]:
            self._writer = style, cut_reply(answer, lambda other: self._dialect.encode(style, other, False))
        return self._dialect.encode(style, answer, True)

    async def _answer_slowly(self, answer: InferResult) -> None:
        envelope = self.envelope
        try:
            try:
                reply = self._dialect.encode(self._style, answer, True)
            except NeedsOffloadError:
                reply = await self._inference.codecs.encode(envelope.dialect, self._style, answer)
            if envelope.reply_coding:
                reply = await asyncio.to_thread(compress, reply, envelope.reply_coding)
        except Exception as error:
            self.refuse(error)
        else:
            self._respond(reply)
