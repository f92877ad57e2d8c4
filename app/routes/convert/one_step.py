"""`/infer` with a model file. It answers as it would from an empty store, and stores nothing unless it succeeds.

The inputs are the conversion's example. A graph checks whatever it took from its example, so a stored model is tried
first, and the file is converted again if that model refuses. Only the new conversion's error is ever the reply.
"""

from __future__ import annotations

import asyncio
import hashlib
import re
from dataclasses import replace
from functools import partial

from app.dataplane.codecs.json_codec import form_call
from app.dataplane.handler import DataPlane
from app.dataplane.types import EncodedResponse, NeedsOffloadError
from app.routes.convert.conversion import check_form
from app.routes.convert.input_values import (
    fixed_arguments,
    is_narrowed_by_a_branch,
    is_shaped_by_values,
    replace_example,
    reword_cause,
)
from app.routes.multipart import Form
from engine.errors import Code, GraphferryError
from engine.registry.registry import ModelRegistry, Turns
from engine.store.folder import BuildSpec, ModelFolder
from engine.store.quota import remove_tree
from engine.store.reader import StoredModel
from engine.store.store import discard
from engine.tensors.ports import Datum

_UNFIT = (Code.INVALID_INPUT, Code.MODEL_FAILED, Code.MODEL_NOT_FOUND)
_RAISED_BY_THE_MODEL = re.compile(r"PyTorch itself cannot run .*?\): [\w.]*(?:Error|Exception): ")


class _Orders:
    """Those that a request's model may be stored under. A digest of what it is good for stands for the example's."""

    def __init__(self, order: BuildSpec, is_named: bool, types: str, sizes: str, values: str) -> None:
        def keyed(key: str) -> BuildSpec:
            return replace(order, example_sha256s=[hashlib.sha256(f"{is_named} {key}".encode()).hexdigest()])

        self.for_any_inputs = keyed("any")
        """An ONNX file, which declares its own."""
        self.by_types, self.by_sizes, self.by_values = keyed(types), keyed(sizes), keyed(values)
        self.in_pytorch = replace(keyed(f"pytorch {types}"), options=replace(order.options, runtime="torch"))
        """In place of a graph that would hold a caller's values."""
        self.all = [self.by_values, self.by_sizes, self.by_types, self.for_any_inputs]
        self.all += [self.in_pytorch] if order.options.runtime == "auto" else []


class OneStep:
    def __init__(self, registry: ModelRegistry, inference: DataPlane, form: Form, staged: ModelFolder) -> None:
        self._catalogue, self._inference, self._staged = registry, inference, staged
        self._order, self._publication = check_form(form, "auto")
        self._inputs, self._outputs = form.fields["inputs"], form.text("outputs")
        self._has_run_staged = False
        self.timing: tuple[float, float] | None = None

    async def answer(self) -> EncodedResponse:
        try:
            return await (self._answer_with_examples() if self._order.example_sha256s else self._answer())
        finally:
            if self._has_run_staged and self._staged.build(1).exists():  # a cluster's nodes may have copies
                remains = self._catalogue.store.stage()
                self._staged.build(1).rename(remains.build(1))
                self._catalogue.pool.forget(remains.path, partial(discard, remains))

    async def _answer(self) -> EncodedResponse:
        registry, tried = self._catalogue, set[str]()
        outline = await self._inference.codecs.outline(self._inputs)
        values = (await asyncio.to_thread(hashlib.sha256, self._inputs)).hexdigest()
        orders = _Orders(self._order, bool(self._publication.name), outline.types, outline.sizes, values)

        def untried() -> StoredModel | None:
            return next((m for m in map(registry.match, orders.all) if m and m.id not in tried), None)

        while True:
            while model := untried():
                tried.add(model.id)
                try:
                    return await self._reuse(model)
                except GraphferryError as error:
                    is_usable = registry.store.has(model.id) and not registry.store.find(model.id).withdrawal
                    if is_usable and error.code not in _UNFIT:
                        raise
            async with registry.turn(f"one-step {orders.by_types.id}") as turns:
                if not untried():
                    return await self._answer_afresh(orders, outline.wide, turns)

    async def _answer_with_examples(self) -> EncodedResponse:
        """The inputs then have no part in the model."""
        registry, order = self._catalogue, self._order
        if not (model := registry.match(order)):
            async with registry.turn(f"one-step {order.id}") as turns:
                if not (model := registry.match(order)):
                    order = await registry.convert(order, self._staged, turns, was_wrong=registry.is_taken(order))
                    reply = await self._run_staged(order, await self._values(self._staged_model(order)))
                    await registry.add_converted(order, self._staged, self._publication)
                    return reply
        return await self._reuse(model)

    async def _reuse(self, model: StoredModel) -> EncodedResponse:
        model = await self._inference.build_guard.usable(model)
        reply = await self._run(model, await self._values(model))
        self._catalogue.publish(model.id, self._publication)
        return reply

    async def _answer_afresh(self, orders: _Orders, wide: list[str], turns: Turns) -> EncodedResponse:
        registry, staged, is_named = self._catalogue, self._staged, bool(self._publication.name)
        await asyncio.to_thread(staged.example(0).write_bytes, self._inputs)
        was_wrong = any(registry.is_taken(order) and not registry.match(order) for order in orders.all)
        model = await self._convert(orders.by_types, turns, was_wrong=was_wrong)
        values = await self._values(model)
        choices = [orders.by_types, orders.by_sizes]
        if model.description()["source"]["format"] == "onnx":
            choices.insert(0, orders.for_any_inputs)
        fixed = [] if is_named else fixed_arguments(model, values)
        if fixed and self._order.options.runtime == "auto" and self._order.options.precision in (None, "tf32"):
            await asyncio.to_thread(remove_tree, staged.build(1))
            model = await self._convert(orders.in_pytorch, turns, was_wrong=False)
            values, choices = await self._values(model), [orders.in_pytorch]
        elif fixed:
            choices = []
        is_declared = bool(signature := self._order.options.signature) and all(entry.dtype for entry in signature)
        if is_shaped_by_values(model, values) or (not is_declared and is_narrowed_by_a_branch(model, values, wide)):
            choices = []
        free = next((order for order in choices if not registry.match(order)), None)
        order = free or orders.by_values
        if model.servable.runtime != "torch":
            order = order.settled()
        elif free and not is_named:
            await asyncio.to_thread(reword_cause, staged, fixed)
        reply = await self._run_staged(order, values)
        if free and not is_named:
            await asyncio.to_thread(replace_example, staged, values)
        if free or is_named:
            await registry.add_converted(order, staged, self._publication)
        return reply

    async def _convert(self, order: BuildSpec, turns: Turns, *, was_wrong: bool) -> StoredModel:
        try:
            return self._staged_model(await self._catalogue.convert(order, self._staged, turns, was_wrong=was_wrong))
        except GraphferryError as error:
            if error.code == Code.INVALID_INPUT and _RAISED_BY_THE_MODEL.match(error.detail):
                raise GraphferryError(Code.MODEL_FAILED, error.detail) from None  # as for any other inference
            raise

    def _staged_model(self, order: BuildSpec) -> StoredModel:
        if self._publication.batching is False:
            self._staged.no_batching.touch()
        return self._catalogue.store.read_folder(order.id, self._staged)

    async def _run_staged(self, order: BuildSpec, values: dict[str, Datum]) -> EncodedResponse:
        model, self._has_run_staged = self._staged_model(order), True
        try:
            return await self._run(model, values)
        finally:
            self._catalogue.pool.scheduler.revoke(model.servable)

    async def _values(self, model: StoredModel) -> dict[str, Datum]:
        return await self._inference.codecs.values(model.inputs, self._inputs)

    async def _run(self, model: StoredModel, values: dict[str, Datum]) -> EncodedResponse:
        call = form_call(model, values, self._outputs)
        answer = await self._catalogue.pool.run(model.servable, call.inputs, call.outputs)
        self.timing = answer.waited, answer.ran
        try:
            return self._inference.dialects["form"].encode(call.style, answer, True)
        except NeedsOffloadError:
            return await self._inference.codecs.encode("form", call.style, answer)
