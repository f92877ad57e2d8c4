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
from engine.pool.job import Answer, Job, Outcome, Runner
from engine.store.shelf import Shelf


class Inference:
    """What a front needs for inference."""

    def __init__(self, shelf: Shelf, runner: Runner, limit_mb: int) -> None:
        self.shelf, self.runner, self.limit_mb = shelf, runner, limit_mb
        self.codecs = CodecProcess(shelf)


class Exchange:
    """`respond` is called once, perhaps before `start` returns, unless it is cancelled."""

    __slots__ = ("_envelope", "_inference", "_job", "_respond", "_style", "_task")

    def __init__(self, inference: Inference, envelope: Envelope, respond: Callable[[Reply], None]) -> None:
        self._inference, self._envelope, self._respond = inference, envelope, respond
        self._job: Job | None = None
        self._task: asyncio.Task[None] | None = None
        self._style: Any = None

    def start(self, body: bytes) -> None:
        envelope = self._envelope
        try:
            if envelope.coding:
                raise TooSlowError
            self._submit(DIALECTS[envelope.dialect].decode(self._inference.shelf, envelope, body, True))
        except TooSlowError:
            self._task = asyncio.create_task(self._start_slowly(body))
        except Exception as error:
            self._respond(refusal(error, envelope))

    def cancel(self) -> None:
        if self._job:
            self._inference.runner.cancel(self._job)
        if self._task:
            self._task.cancel()

    async def _start_slowly(self, body: bytes) -> None:
        envelope, inference = self._envelope, self._inference
        try:
            if envelope.coding:
                body = await asyncio.to_thread(expand, body, envelope.coding, envelope.limit_mb)
            try:
                call = DIALECTS[envelope.dialect].decode(inference.shelf, envelope, body, True)
            except TooSlowError:
                call = await inference.codecs.decode(envelope, body)
            self._submit(call)
        except Exception as error:
            self._respond(refusal(error, envelope))

    def _submit(self, call: Call) -> None:
        model, inputs, outputs, timeout, self._style = call
        job = Job(model.servable, inputs, outputs, self._answered, timeout)
        self._inference.runner.submit(job)
        self._job = job

    def _answered(self, outcome: Outcome) -> None:
        self._job, envelope = None, self._envelope
        if not isinstance(outcome, Answer):
            self._respond(refusal(outcome, envelope))
            return
        try:
            if envelope.reply_coding:
                raise TooSlowError
            reply = DIALECTS[envelope.dialect].encode(self._style, outcome, True)
        except TooSlowError:
            self._task = asyncio.create_task(self._answer_slowly(outcome))
            return
        except Exception as error:
            reply = refusal(error, envelope)
        self._respond(reply)

    async def _answer_slowly(self, answer: Answer) -> None:
        envelope = self._envelope
        try:
            try:
                reply = DIALECTS[envelope.dialect].encode(self._style, answer, True)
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
