"""Runs an inference request from its encoded body to its encoded response, for any protocol and transport.

A transport calls `DataPlane.infer`, or keeps an `InferenceHandler` for each connection. An ordinary request is
answered through callbacks alone, because an asyncio task would cost more than running a small model.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

from app.dataplane.build_guard import BuildGuard
from app.dataplane.codecs.compression import compress, decompress
from app.dataplane.memory_budget import MemoryBudget, Reservation, check_body_size
from app.dataplane.offload import Offloader, make_codecs
from app.dataplane.processing.pipeline import Pipeline
from app.dataplane.sequences import UNDECODED_STEP, SequenceStep, completed_inputs
from app.dataplane.shedding import LoadShedder
from app.dataplane.templates.cache import TemplateCache
from app.dataplane.templates.requests import RequestTemplate
from app.dataplane.templates.responses import response_template
from app.dataplane.types import EncodedResponse, InferRequest, NeedsOffloadError, Reply, RequestMeta, ResponseOptions
from app.errors import RETRYABLE, to_api_error
from app.settings import HttpLimits
from app.telemetry.access_log import AccessLog, RequestContext
from engine.errors import Code, GraphferryError
from engine.logs import REQUEST_ID
from engine.scheduler.sequences import PINNED_VERSION, SEQUENCE_LIMIT
from engine.scheduler.types import InferResult, Outcome, PendingRequest, Runner, SequenceKey, SequenceRequest, Servable
from engine.settings import EngineSettings
from engine.store.reader import StoreReader
from engine.tensors.ports import Datum

_NO_MODEL, _NO_VERSION = Servable("", "", {}, 0), -1


class DataPlane:
    """What all transports in one frontend process share.

    A request is logged and counted in the metrics if its transport calls `access_log.begin` and `record` around it.
    """

    def __init__(
        self,
        store: StoreReader,
        runner: Runner,
        limits: HttpLimits,
        build_guard: BuildGuard,
        settings: EngineSettings | None = None,
    ) -> None:
        self.store, self.runner, self.limits, self.build_guard = store, runner, limits, build_guard
        self.codecs = make_codecs(limits)
        self.offloader = Offloader(store, limits, self.codecs)
        self.templates = TemplateCache(store, self.codecs)
        self.pipeline = Pipeline(runner, settings or EngineSettings())
        self.memory_budget, self.shedder = MemoryBudget(limits.max_buffered_mb), LoadShedder()
        self.access_log = AccessLog(limits.log_requests)

    def infer(self, meta: RequestMeta, body: bytes, context: RequestContext) -> asyncio.Future[Reply]:
        """The future's result is the response or the error. Cancelling the future cancels the request."""
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        handler = InferenceHandler(
            self, meta, context, lambda reply: None if future.done() else future.set_result(reply)
        )
        future.add_done_callback(lambda _: handler.cancel())
        try:
            check_body_size(len(body), self.limits.max_body_mb)
            handler.start(body)
        except GraphferryError as error:
            handler.fail(error)
        return future


class InferenceHandler:
    """Runs requests that have the same `RequestMeta`, one at a time. Set `context` anew for each.

    `respond` is called once for each request, perhaps before `start` returns. After `cancel` it may still get an error.
    """

    __slots__ = (
        "_codec", "_dataplane", "_model_id", "_options", "_pending", "_pinned", "_respond", "_shedder", "_task",
        "_template", "context", "meta",
    )  # fmt: skip

    def __init__(
        self, dataplane: DataPlane, meta: RequestMeta, context: RequestContext, respond: Callable[[Reply], None]
    ) -> None:
        self._dataplane, self.meta, self.context, self._respond = dataplane, meta, context, respond
        self._codec, self._shedder = dataplane.codecs[meta.codec], dataplane.shedder
        self._model_id, self._options = "", ResponseOptions("")
        self._pending: PendingRequest | None = None
        self._task: asyncio.Task[None] | None = None
        self._pinned: InferenceHandler | None = None
        """Has taken over the latest request whose sequence began with another version."""
        self._template: RequestTemplate | None = None
        """The template that read the latest request. The next is likely to fit it too."""

    def start(self, body: bytes) -> None:
        if self._shedder.full_queues and (queue_full := self.queue_full_error(body)):
            self.fail(queue_full)
            return
        template = self._template
        try:
            if (
                template
                and template.store_changes == self._dataplane.store.changes[0]
                and (read := template.read(body))
            ):
                self._submit(body, template.request, read[0], read[1])
            else:
                self._submit(body, *self._decode(body))
        except Exception as error:
            if isinstance(error, NeedsOffloadError) or getattr(error, "code", None) == Code.MODEL_DAMAGED:
                self._task = asyncio.create_task(self._start_async(body))
            else:
                self._on_undecoded(body, error)

    def queue_full_error(self, body: bytes) -> GraphferryError | None:
        """The error to send without decoding, if the model's queue is known to be full. The body's start is enough."""
        try:
            model = self._codec.guess_model(self._dataplane.store, self.meta, body)
        except GraphferryError:
            return None  # decoding reports it
        return self._shedder.error_for(model.id) if model else None

    def fail(self, error: Exception) -> None:
        self.context.timing = None
        if not isinstance(error, GraphferryError):
            token = REQUEST_ID.set(self.context.request_id.decode())
            error = to_api_error(error)
            REQUEST_ID.reset(token)
        error = error.with_traceback(None)  # which would keep the body in memory while the error waits to be sent
        if error.code in RETRYABLE:
            self._shedder.send(self._respond, error)
        else:
            self._respond(error)

    def cancel(self) -> None:
        if self._pending:
            self._dataplane.runner.cancel(self._pending)
            self._shedder.add_free_slots(self._model_id, 1)
        if self._task:
            self._task.cancel()
        if self._pinned:
            self._pinned.cancel()

    def _decode(self, body: bytes) -> tuple[InferRequest, dict[str, Datum], ResponseOptions]:
        """With another template if one fits, or else with the codec."""
        meta, dataplane, self._template = self.meta, self._dataplane, None
        if meta.coding:
            raise NeedsOffloadError
        kind = dataplane.templates.kind_of(meta, body)
        for template in dataplane.templates.find(kind) if kind else ():
            if template.meta == meta and (read := template.read(body)):
                self._template = template
                return template.request, *read
        request = self._codec.decode(dataplane.store, meta, body, True)
        if dataplane.build_guard.blocks(request.model):
            raise NeedsOffloadError
        if kind and not request.response_options.processing:  # a template cannot write labels
            dataplane.templates.learn(kind, meta, body, request)
        return request, request.inputs, request.response_options

    async def _start_async(self, body: bytes) -> None:
        """For a request that must wait: for decompression, for the offload process, or for its model's rebuild."""
        meta, dataplane = self.meta, self._dataplane
        reservation = Reservation(dataplane.memory_budget)
        try:
            reservation.hold(len(body))
            if meta.coding:
                body = await asyncio.to_thread(decompress, body, meta.coding, dataplane.limits.max_body_mb)
                reservation.hold(len(body))
            try:
                request = await dataplane.offloader.decode(meta, body)
            except GraphferryError as error:
                # A model that has lost its description has no inputs to decode for, until it is rebuilt.
                model = error.code == Code.MODEL_DAMAGED and self._codec.guess_model(dataplane.store, meta, body)
                if not model:
                    raise
                await dataplane.build_guard.usable(model)
                request = await dataplane.offloader.decode(meta, body)
            while dataplane.build_guard.blocks(request.model):
                await dataplane.build_guard.usable(request.model, request.timeout)
                request = await dataplane.offloader.decode(meta, body)  # for the new build
            self._submit(body, request, request.inputs, request.response_options)
        except Exception as error:
            self._on_undecoded(body, error)
        finally:
            reservation.hold(0)

    def _on_undecoded(self, body: bytes, error: Exception) -> None:
        """Only the scheduler knows a sequence's version. It answers a request for no version with the right one."""
        if isinstance(error, GraphferryError) and (step := error.extra.get(UNDECODED_STEP)):
            key, done = (self.meta.key, step[0], step[1]), partial(self._on_step_outcome, body)
            self._enqueue(SequenceRequest(_NO_MODEL, {}, None, done, None, key, _NO_VERSION, False, False))
        else:
            self.fail(error)

    def _submit(self, body: bytes, request: InferRequest, inputs: dict[str, Datum], options: ResponseOptions) -> None:
        model, self._options = request.model, options
        if options.processing and options.processing.field:
            self._model_id, self._task = model.id, asyncio.create_task(self._run_pipeline(request))
            return
        self._model_id, servable, outputs, timeout = model.id, model.servable, request.outputs, request.timeout
        if not (step := options.sequence):
            batch_key = self._template.batch_key if self._template else None
            self._enqueue(PendingRequest(servable, inputs, outputs, self._on_outcome, timeout, batch_key))
        elif servable.state:
            inputs, done = completed_inputs(model, step, inputs), partial(self._on_step_outcome, body)
            place = self._key_of(step), step.version, step.start, step.end
            self._enqueue(SequenceRequest(servable, inputs, outputs, done, timeout, *place))
        elif outputs is None:  # it only ends the sequence
            self._on_outcome(InferResult({}, "cpu"))
        else:  # its Triton config has controls, and no state
            inputs = completed_inputs(model, step, inputs)
            self._enqueue(PendingRequest(servable, inputs, outputs, self._on_outcome, timeout))

    def _enqueue(self, pending: PendingRequest) -> None:
        self._pending = pending
        if self._shedder.full_queues:
            self._shedder.add_free_slots(self._model_id, -1)
        try:
            self._dataplane.runner.submit(pending)
        except GraphferryError as error:
            pending.finish(error)

    def _key_of(self, step: SequenceStep) -> SequenceKey:
        return self.meta.key, step.model, step.id

    def _on_step_outcome(self, body: bytes, outcome: Outcome) -> None:
        version = None if isinstance(outcome, InferResult) else outcome.extra.pop(PINNED_VERSION, None)
        if version is None or self.meta.pinned_version is not None:
            self._on_outcome(outcome)
            return
        meta = self.meta._replace(pinned_version=version, coding=None)  # `body` is decompressed
        self._pending, self._pinned = None, InferenceHandler(self._dataplane, meta, self.context, self._respond)
        self._pinned.start(body)

    def _on_unsent(self) -> None:
        """The model has run, and the client will not get its result. A sequence must not go on as if it had."""
        if step := self._options.sequence:
            self._dataplane.runner.lose_sequence(self._key_of(step))

    async def _run_pipeline(self, request: InferRequest) -> None:
        try:
            outcome: Outcome = await self._dataplane.pipeline.run(request)
        except GraphferryError as error:
            outcome = error
        except Exception as error:
            self.fail(error)
            return
        self._on_outcome(outcome)

    def _on_outcome(self, outcome: Outcome) -> None:
        self._pending, template = None, self._template.response if self._template else None
        if self._shedder.full_queues:
            self._shedder.add_free_slots(self._model_id, 1)
        if not isinstance(outcome, InferResult):
            if outcome.code == Code.OVERLOADED and not outcome.extra.pop(SEQUENCE_LIMIT, False):
                self._shedder.mark_full(self._model_id, outcome)
            self.fail(outcome)
            return
        self.context.timing = outcome.waited, outcome.ran
        try:
            response = (template and template.write(self._options, outcome)) or self._encode(outcome)
        except NeedsOffloadError:
            self._task = asyncio.create_task(self._respond_async(outcome))
            self._task.add_done_callback(lambda task: self._on_unsent() if task.cancelled() else None)
        except Exception as error:
            self._on_unsent()
            self.fail(error)
        else:
            self._respond(response)

    def _encode(self, result: InferResult) -> EncodedResponse:
        if self.meta.response_coding:
            raise NeedsOffloadError
        if (template := self._template) and template.awaits_result:
            template.response, template.awaits_result = response_template(self._codec, self._options, result), False
        return self._codec.encode(self._options, result, True)

    async def _respond_async(self, result: InferResult) -> None:
        try:
            response = await self._dataplane.offloader.encode(self.meta.codec, self._options, result)
            if self.meta.response_coding:
                response = await asyncio.to_thread(compress, response, self.meta.response_coding)
        except Exception as error:
            self._on_unsent()
            self.fail(error)
        else:
            self._respond(response)
