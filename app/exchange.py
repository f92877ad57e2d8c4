"""One inference, from its body to its reply, for either protocol and however it arrived.

The usual request is answered by callbacks alone: a task would cost more than a small model does.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from app.calls import Call, Envelope, Reply, TooSlowError
from app.codec_process import DIALECTS, CodecProcess
from app.compression import compress, expand
from app.problems import problem
from app.stencils import ReplyStencil, RequestStencil, cut_reply, cut_request
from engine.pool.job import Answer, Footprint, Job, Outcome, Runner, measure
from engine.store.shelf import Shelf
from engine.tensors.ports import Datum

_FIRST_STENCIL = 4
"""The request of a connection from which stencils are first cut."""


class Inference:
    """What a front needs for inference."""

    def __init__(self, shelf: Shelf, runner: Runner, limit_mb: int) -> None:
        self.shelf, self.runner, self.limit_mb = shelf, runner, limit_mb
        self.codecs = CodecProcess(shelf)


class Exchange:
    """Takes requests with one envelope, one at a time.

    `respond` is called once for each, perhaps before `start` returns, unless it is cancelled.
    """

    __slots__ = (
        "_changes", "_dialect", "_footprint", "_inference", "_job", "_misses", "_reader", "_respond", "_style", "_task",
        "_writer", "envelope",
    )  # fmt: skip

    def __init__(self, inference: Inference, envelope: Envelope, respond: Callable[[Reply], None]) -> None:
        self._inference, self.envelope, self._respond = inference, envelope, respond
        self._dialect = DIALECTS[envelope.dialect]
        self._job: Job | None = None
        self._task: asyncio.Task[None] | None = None
        self._style: Any = None
        self._reader: RequestStencil | None = None
        self._writer: tuple[Any, ReplyStencil | None] = None, None
        """The style that a stencil was sought for, and that stencil."""
        self._footprint: Footprint | None = None
        self._changes = self._misses = 0

    def start(self, body: bytes) -> None:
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
            self._respond(refusal(error, self.envelope))

    def _decode(self, body: bytes) -> Call:
        if self.envelope.coding:
            raise TooSlowError
        shelf = self._inference.shelf
        changes = shelf.changes[0]
        call = self._dialect.decode(shelf, self.envelope, body, True)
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
        if self._task:
            self._task.cancel()

    async def _start_slowly(self, body: bytes) -> None:
        envelope, inference = self.envelope, self._inference
        try:
            if envelope.coding:
                body = await asyncio.to_thread(expand, body, envelope.coding, envelope.limit_mb)
            try:
                call = self._dialect.decode(inference.shelf, envelope, body, True)
            except TooSlowError:
                call = await inference.codecs.decode(envelope, body)
            self._submit(call, call.inputs)
        except Exception as error:
            self._respond(refusal(error, envelope))

    def _submit(self, call: Call, inputs: dict[str, Datum], footprint: Footprint | None = None) -> None:
        model, _, outputs, timeout, self._style = call
        job = Job(model.servable, inputs, outputs, self._answered, timeout, footprint)
        self._inference.runner.submit(job)
        self._job = job

    def _answered(self, outcome: Outcome) -> None:
        self._job, (style, writer) = None, self._writer
        if not isinstance(outcome, Answer):
            self._respond(refusal(outcome, self.envelope))
            return
        try:
            reply = (writer and style is self._style and writer.write(outcome)) or self._encode(outcome)
        except TooSlowError:
            self._task = asyncio.create_task(self._answer_slowly(outcome))
            return
        except Exception as error:
            reply = refusal(error, self.envelope)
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
            reply = refusal(error, envelope)
        self._respond(reply)


def refusal(error: Exception, envelope: Envelope) -> Reply:
    response = problem(error, v2=envelope.dialect == "v2")
    fields = b"".join(b"%b: %b\r\n" % field for field in response.raw_headers if field[0] != b"content-length")
    return Reply(response.status_code, fields, [response.body])
