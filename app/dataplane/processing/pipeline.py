"""Runs a request of text or images: prepares each in a processor, runs it as a row of its own, and joins the results.

No row is padded to another's length, so an answer never depends on what it was sent with. The scheduler batches them.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import numpy as np

from app.dataplane.processing.options import ProcessingOptions
from app.dataplane.types import InferRequest
from engine.errors import Code, GraphferryError
from engine.processing.plan import EMBEDDING, TOKENIZER_FILE, ImagePlan, TextPlan
from engine.processing.processors import Processors
from engine.scheduler.types import InferResult, Outcome, PendingRequest, Runner, check_size, nbytes
from engine.settings import EngineSettings
from engine.tensors.dtypes import Array
from engine.tensors.ports import Datum, check_shapes

_MAX_ROWS_OF_ONE, _MAX_ROWS_OF_ALL = 64, 112
"""How many rows one request, and all of a frontend's, keep in the scheduler's queue. Each may always have one.

The rows of eight frontends, the most that start by default, fit in the default --max-queue.
"""
_JOB_CHARS = 1 << 16
"""Texts are tokenised in jobs of about this size, so that other requests get their turn."""


class _Row(NamedTuple):
    position: int
    inputs: dict[str, Array]
    tokens: slice = slice(None)
    """Where its real tokens are."""


class Pipeline:
    def __init__(self, runner: Runner, settings: EngineSettings) -> None:
        self._runner, self._settings = runner, settings
        self._tokenisers, self._decoders = Processors("text", settings), Processors("images", settings)
        self._running = 0
        self._queued: set[PendingRequest] = set()
        self._max_rows = min(_MAX_ROWS_OF_ALL, settings.max_queue // 2)

    def stop(self) -> None:
        self._tokenisers.stop()
        self._decoders.stop()

    async def run(self, request: InferRequest) -> InferResult:
        options, plan = request.response_options.processing, request.model.processing
        assert options and options.field
        items: Any = request.inputs[options.field]
        deadline = time.monotonic() + min(request.timeout or np.inf, self._settings.queue_timeout)
        if plan.text:
            rows = self._text_rows(request, plan.text, options, items, deadline)
        else:
            assert plan.image
            rows = self._image_rows(request, plan.image, options, items, deadline)
        batch = _Batch(self._runner, self._queued, request, len(items), self._settings.max_output_mb)
        self._running += 1
        try:
            async with aclosing(rows):  # type: ignore[type-var]
                async for row in rows:
                    share = math.ceil(self._max_rows / self._running)
                    room = self._max_rows - len(self._queued) + len(batch.pending)
                    window = max(1, min(_MAX_ROWS_OF_ONE, len(items), share, room))
                    await batch.wait_until_below(window)
                    batch.submit(row, deadline, window)
            await batch.wait_until_below(1)
        finally:
            self._running -= 1
            batch.cancel()
        return batch.result()

    async def _text_rows(
        self, request: InferRequest, plan: TextPlan, options: ProcessingOptions, texts: Sequence[Array], deadline: float
    ) -> AsyncIterator[_Row]:
        """All are tokenised first, so that a text that is too long costs no run. Similar lengths come together."""
        model, size = request.model, nbytes(list(texts))
        encoded: list[Array] = []
        for job in _jobs(texts):
            call = self._tokenisers.call({}, (plan, job, options.truncate), size, model.build / TOKENIZER_FILE)
            encoded += (await _by(deadline, call))["rows"]
        options.tokens = sum(each.shape[1] for each in encoded)
        for position, (ids, types) in sorted(enumerate(encoded), key=lambda pair: -pair[1].shape[1]):
            yield _Row(position, plan.feed(model.inputs, ids, types), plan.real_tokens(len(ids)))

    async def _image_rows(
        self,
        request: InferRequest,
        plan: ImagePlan,
        options: ProcessingOptions,
        files: Sequence[Array],
        deadline: float,
    ) -> AsyncIterator[_Row]:
        size = nbytes(list(files))
        for position, file in enumerate(files):
            metadata = plan, _name("image", position, len(files)), options.is_base64
            reply = await _by(deadline, self._decoders.call({"image": file}, metadata, size))
            inputs = plan.feed(request.model.inputs, reply["pixels"])
            check_shapes(request.model.inputs, inputs)
            yield _Row(position, inputs)


def _name(kind: str, position: int, count: int) -> str:
    return f"The {kind}" if count == 1 else f"The {kind} at index {position}"


def _jobs(texts: Sequence[Array]) -> Iterator[list[tuple[str, list[str]]]]:
    job: list[tuple[str, list[str]]] = []
    chars = 0
    for position, text in enumerate(texts):
        job.append((_name("text", position, len(texts)), text.tolist()))
        chars += sum(map(len, text))
        if chars >= _JOB_CHARS or position == len(texts) - 1:
            yield job
            job, chars = [], 0


async def _by(deadline: float, call: Any) -> Any:
    with suppress(TimeoutError):
        async with asyncio.timeout(deadline - time.monotonic()):
            return await call
    raise GraphferryError(
        Code.TIMEOUT,
        "The request's deadline passed while its text or images were being read. "
        "Retry, or raise its timeout or --queue-timeout.",
    )


class _Batch:
    """The rows of one request, on their way through the pool. `queued` has the rows of all requests."""

    def __init__(
        self, runner: Runner, queued: set[PendingRequest], request: InferRequest, count: int, max_output_mb: int
    ) -> None:
        options = request.response_options.processing
        assert options
        self._runner, self._model, self._options, self._max_output_mb = runner, request.model, options, max_output_mb
        self._queued = queued
        plan, names = request.model.processing, [spec.name for spec in request.model.outputs]
        scores = [plan.labels.output] if plan.labels and options.labels else []
        self._shown = request.outputs or ([EMBEDDING, *scores] if plan.pooling else names)
        self._pooling = plan.pooling if EMBEDDING in self._shown else None
        computed = {*self._shown, self._pooling and self._pooling.output}
        self._computed = None if computed >= {*names} else [name for name in names if name in computed]
        self.pending: dict[int, PendingRequest] = {}
        self._outcomes: asyncio.Queue[tuple[_Row, Outcome]] = asyncio.Queue()
        self._rows: list[dict[str, Datum]] = [{}] * count
        self._size, self._device, self._began, self._waited = 0, "cpu", time.monotonic(), np.inf

    def submit(self, row: _Row, deadline: float, window: int) -> None:
        """`window` is the number of rows that the request keeps in the queue. They count as one request there."""
        pending = self.pending[row.position] = PendingRequest(
            self._model.servable,
            row.inputs,
            self._computed,
            lambda outcome: self._outcomes.put_nowait((row, outcome)),
            deadline - time.monotonic(),
        )
        pending.share = 1 / window
        self._queued.add(pending)
        self._runner.submit(pending)

    async def wait_until_below(self, count: int) -> None:
        while len(self.pending) >= count or not self._outcomes.empty():
            row, outcome = await self._outcomes.get()
            self._queued.remove(pending := self.pending.pop(row.position))
            if isinstance(outcome, GraphferryError):
                raise outcome
            self._device = outcome.device
            self._waited = min(self._waited, pending.arrived + outcome.waited - self._began)
            self._keep(row, outcome.outputs)

    def _keep(self, row: _Row, outputs: dict[str, Any]) -> None:
        if pooling := self._pooling:
            vector = pooling.embed(outputs[pooling.output][0], row.tokens, self._options.dimensions)
            outputs = outputs | {EMBEDDING: vector[None]}
        self._rows[row.position] = kept = {name: outputs[name] for name in self._shown}
        self._size += nbytes(kept)
        if self._size > self._max_output_mb << 20:
            check_size({"all": list(self._rows)}, self._max_output_mb)

    def cancel(self) -> None:
        for pending in self.pending.values():
            self._queued.remove(pending)
            self._runner.cancel(pending)

    def result(self) -> InferResult:
        outputs = {name: _joined([row[name] for row in self._rows]) for name in self._shown}
        return InferResult(outputs, self._device, self._waited, time.monotonic() - self._began - self._waited)


def _joined(values: list[Any]) -> Datum:
    """One tensor if each value is a row of the same shape, and otherwise a sequence."""
    if len(values) == 1:
        return values[0]  # type: ignore[no-any-return]
    shapes = {value.shape if isinstance(value, np.ndarray) else None for value in values}
    if len(shapes) > 1 or (shape := shapes.pop()) is None:
        return values
    return np.concatenate(values) if shape[:1] == (1,) else np.stack(values)
