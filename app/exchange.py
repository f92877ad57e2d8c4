"""One inference, from its body to its reply, for either protocol and however it arrived.

The usual request is answered by callbacks alone: a task would cost more than a small model does.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from app.buffers import Buffers, Claim
from app.calls import Call, Envelope, Reply, TooSlowError
from app.codec_process import CodecProcess, dialects
from app.compression import compress, expand
from app.front_config import FrontConfig
from app.problems import refusal
from app.reviews import Reviews
from app.shedding import Shedding
from app.stencils import ReplyStencil, RequestStencil, cut_reply, cut_request
from engine.errors import Code, GraphferryError
from engine.logs import REQUEST_ID
from engine.pool.job import Answer, Footprint, Job, Outcome, Runner, measure
from engine.store.shelf import Shelf
from engine.tensors.ports import Datum

_FIRST_STENCIL = 4
"""The request of a connection from which stencils are first cut."""


class Inference:
    """What a front needs for inference."""

    def __init__(self, shelf: Shelf, runner: Runner, config: FrontConfig, reviews: Reviews) -> None:
        self.shelf, self.runner, self.config, self.reviews = shelf, runner, config, reviews
        self.dialects, self.codecs = dialects(config), CodecProcess(shelf, config)
        self.buffers, self.shedding = Buffers(config.max_buffered_mb), Shedding()


class Exchange:
    """Takes requests with one envelope, one at a time.

    `respond` is called once for each, perhaps before `start` returns. After `cancel`, a refusal may still come.
    """

    __slots__ = (
        "_changes", "_dialect", "_footprint", "_inference", "_job", "_misses", "_model_id", "_reader", "_respond",
        "_shedding", "_style", "_task", "_writer", "envelope", "request_id", "timing",
    )  # fmt: skip

    def __init__(self, inference: Inference, envelope: Envelope, respond: Callable[[Reply], None]) -> None:
        self._inference, self.envelope, self._respond = inference, envelope, respond
        self._dialect, self._shedding = inference.dialects[envelope.dialect], inference.shedding
        self.request_id, self._model_id = b"", ""
        self.timing: tuple[float, float] | None = None
        """Of the latest request, if it ran: its seconds in the queue and in a worker."""
        self._job: Job | None = None
        self._task: asyncio.Task[None] | None = None
        self._style: Any = None
        self._reader: RequestStencil | None = None
        self._writer: tuple[Any, ReplyStencil | None] = None, None
        """The style that a stencil was sought for, and that stencil."""
        self._footprint: Footprint | None = None
        self._changes = self._misses = 0

    def start(self, body: bytes) -> None:
        if self._shedding.full and (shed := self.early_refusal(body)):
            self.shed(shed)
            return
        reader, shelf = self._reader, self._inference.shelf
        try:
            if reader and self._changes == shelf.changes[0] and (inputs := reader.read(body)):
                self._submit(reader.call, inputs, self._footprint)
            else:
                call = self._decode(body)
                self._submit(call, call.inputs)
        except TooSlowError:
            self._task = asyncio.create_task(self._start_slowly(body))
        except Exception as error:
            self.refuse(error)

    def early_refusal(self, body: bytes) -> Reply | None:
        """If the queue is sure to be full. The start of the body will do."""
        try:
            model = self._dialect.guess_model(self._inference.shelf, self.envelope, body)
        except GraphferryError:
            return None  # decoding says what is wrong
        return self._shedding.refusal(model.id, v2=self.envelope.dialect == "v2") if model else None

    def shed(self, reply: Reply) -> None:
        self.timing = None
        self._shedding.send(self._respond, reply)

    def refuse(self, error: Exception) -> None:
        token = REQUEST_ID.set(self.request_id.decode())
        self.timing, reply = None, refusal(error, v2=self.envelope.dialect == "v2")
        REQUEST_ID.reset(token)
        (self.shed if reply.status == HTTPStatus.SERVICE_UNAVAILABLE else self._respond)(reply)

    def _decode(self, body: bytes) -> Call:
        if self.envelope.coding:
            raise TooSlowError
        shelf = self._inference.shelf
        changes = shelf.changes[0]
        call = self._dialect.decode(shelf, self.envelope, body, True)
        if self._inference.reviews.holds(call.model):
            raise TooSlowError
        if self._reader and changes != self._changes:
            self._reader, self._misses = None, 0
        self._misses += 1
        if self._misses >= _FIRST_STENCIL and self._misses.bit_count() == 1:  # ever more rarely, if they do not help
            self._reader = cut_request(
                call, body, lambda other: self._dialect.decode(shelf, self.envelope, other, False)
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
        claim = Claim(inference.buffers)
        try:
            claim.hold(len(body))
            if envelope.coding:
                body = await asyncio.to_thread(expand, body, envelope.coding, inference.config.max_body_mb)
                claim.hold(len(body))
            call = await self._decode_slowly(body)
            while inference.reviews.holds(call.model):
                await inference.reviews.usable(call.model, call.timeout)
                call = await self._decode_slowly(body)  # for the new build
            self._submit(call, call.inputs)
        except Exception as error:
            self.refuse(error)
        finally:
            claim.hold(0)

    async def _decode_slowly(self, body: bytes) -> Call:
        try:
            return self._dialect.decode(self._inference.shelf, self.envelope, body, True)
        except TooSlowError:
            return await self._inference.codecs.decode(self.envelope, body)

    def _submit(self, call: Call, inputs: dict[str, Datum], footprint: Footprint | None = None) -> None:
        model, self._style = call.model, call.style
        job = Job(model.servable, inputs, call.outputs, self._answered, call.timeout, footprint)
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
        if not isinstance(outcome, Answer):
            if outcome.code == Code.OVERLOADED:
                self._shedding.was_refused(self._model_id, outcome)
            self.refuse(outcome)
            return
        self.timing = outcome.waited, outcome.ran
        try:
            reply = (writer and style is self._style and writer.write(outcome)) or self._encode(outcome)
        except TooSlowError:
            self._task = asyncio.create_task(self._answer_slowly(outcome))
        except Exception as error:
            self.refuse(error)
        else:
            self._respond(reply)

    def _encode(self, answer: Answer) -> Reply:
        if self.envelope.reply_coding:
            raise TooSlowError
        style = self._style
        if self._reader and style is self._reader.call.style and style is not self._writer[0]:
            self._writer = style, cut_reply(answer, lambda other: self._dialect.encode(style, other, False))
        return self._dialect.encode(style, answer, True)

    async def _answer_slowly(self, answer: Answer) -> None:
        envelope = self.envelope
        try:
            try:
                reply = self._dialect.encode(self._style, answer, True)
            except TooSlowError:
                reply = await self._inference.codecs.encode(envelope.dialect, self._style, answer)
            if envelope.reply_coding:
                reply = await asyncio.to_thread(compress, reply, envelope.reply_coding)
        except Exception as error:
            self.refuse(error)
        else:
            self._respond(reply)
