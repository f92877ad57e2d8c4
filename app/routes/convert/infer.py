"""`POST /infer` as a multipart form. A JSON request is answered before it reaches FastAPI, and only documented here.

With a model file, it is a one-step inference. That answers as it would from an empty store, and stores nothing unless
it succeeds. The inputs serve as the conversion's example. A graph checks every assumption that it took from its
example, so a stored model is safe to try first. If that model rejects the inputs, the file is converted again with
them. The caller never sees the stored model's error, only that of the new conversion.
"""

from __future__ import annotations

import asyncio
import hashlib
import re
from dataclasses import replace
from functools import partial
from typing import Any

import orjson
from fastapi import APIRouter, Request
from starlette.responses import Response

from app.auth.access import needs_full_key
from app.dataplane.codecs.json_codec import form_request
from app.dataplane.handler import DataPlane
from app.dataplane.processing.codecs import PartsCodec, pack_parts
from app.dataplane.processing.fields import OPTION_KEYS, processing_options
from app.dataplane.types import EncodedResponse, RequestMeta
from app.errors import bad_request
from app.http.asgi import InferenceResponse, cancel_on_disconnect
from app.routes import schemas
from app.routes.convert.input_values import (
    depends_on_values,
    fixed_arguments,
    is_narrowed_by_a_branch,
    redact_warnings,
    replace_example,
)
from app.routes.convert.upload import parse_form
from app.routes.core import registry_of
from app.routes.models.description import signature_warnings
from app.routes.multipart import Form, read_form
from app.routes.schemas import problems
from engine.errors import Code, GraphferryError
from engine.registry.registry import ModelLock, ModelRegistry
from engine.store.folder import BuildSpec, ModelFolder
from engine.store.quota import remove_tree
from engine.store.reader import StoredModel
from engine.store.store import discard
from engine.tensors.file_kinds import file_kind
from engine.tensors.frames import unpack
from engine.tensors.json_in import decode_text
from engine.tensors.ports import Datum, invalid_input

router = APIRouter()
_INPUTS_DO_NOT_FIT = (Code.INVALID_INPUT, Code.MODEL_FAILED, Code.MODEL_NOT_FOUND)
_Answer = tuple[StoredModel, EncodedResponse]
_RAISED_BY_THE_MODEL = re.compile(r"PyTorch itself cannot run .*?\): [\w.]*(?:Error|Exception): ")


@router.post(
    "/infer", name="infer", tags=["convert and run"], response_model=schemas.Inference | schemas.FormInference,
    responses=problems(400, 404, 409, 413, 422, 503, 504, 507), openapi_extra=schemas.INFER_BODY,
)  # fmt: skip
async def infer_form(request: Request) -> Response:
    """Runs a stored model. As multipart, it also takes a model file, which it converts first."""
    registry, settings, dataplane = registry_of(request), request.app.state.settings, request.app.state.dataplane
    async with registry.store.staging() as staged:
        form = await read_form(request, staged, schemas.INFER_FIELDS, settings)
        _resolve_aliases(form)
        parts = _pack(form)
        if not (reference := form.text("model")):
            if not request.state.may_upload:
                raise needs_full_key("upload one")
            one_step = OneStep(registry, dataplane, form, staged, parts)
            body = await cancel_on_disconnect(request.receive, one_step.answer())
            request.state.context.timing = one_step.timing
            return Response(body, media_type="application/json")
    if stored_with := [*form.processing_sha256s, *(name for name in ("pooling", "max_tokens") if form.text(name))]:
        raise bad_request(f"{stored_with[0]!r} is stored with a model. Send it to /convert, with the model's file.")
    meta = RequestMeta("parts" if parts else "form", reference, outputs=form.text("outputs"))
    return InferenceResponse(dataplane, meta, parts or form.fields["inputs"])


def _resolve_aliases(form: Form) -> None:
    for alias, name in schemas.TEXT_ALIASES.items():
        if form.text(alias):
            if name in form.fields or (name == "model" and form.model_sha256):
                raise bad_request(f"Send one of {name!r} and {alias!r}, and not both.")
            form.fields[name] = form.fields.pop(alias)


def _pack(form: Form) -> bytes | None:
    """The body for `PartsCodec`, or None if the form has only tensors."""
    given = [*form.items, *form.fields.keys() & {"inputs"}]
    if len(given) > 1 and form.items.get("text") == [b""]:  # a browser sends a blank field too
        given.remove("text")
    if not given:
        raise bad_request(
            "Expected the field 'inputs', as JSON text or an .npz, .npy or CSV file, or else 'text' or 'image', "
            "but got none."
        )
    if len(given) > 1:
        raise bad_request(f"Send one of {' and '.join(map(repr, given))}, and not both.")
    fields = {name: _option(text) for name in OPTION_KEYS if (text := form.text(name))}
    if given == ["text"]:
        return pack_parts(fields | {"text": [*map(_text, form.items["text"])]}, [])
    if given == ["image"]:
        return pack_parts(fields | {"images": None}, form.items["image"])
    return pack_parts(fields | {"inputs": None}, [form.fields["inputs"]]) if fields else None


def _option(text: str) -> Any:
    """A form's text as the value that JSON would have."""
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else {"true": True, "false": False}.get(text.lower(), text)


def _text(content: bytes) -> str:
    try:
        return decode_text(content, "strict")
    except UnicodeDecodeError:
        raise invalid_input(f"'text' must be text in UTF-8, but is {file_kind(content) or 'not'}.") from None


class _Specs:
    """The specs that a request's model may be stored under.

    In each, the example's digest is replaced by a digest of the inputs that the model is valid for.
    """

    def __init__(self, spec: BuildSpec, is_named: bool, types: str, sizes: str, values: str) -> None:
        def keyed(key: str) -> BuildSpec:
            return replace(spec, example_sha256s=[hashlib.sha256(f"{is_named} {key}".encode()).hexdigest()])

        self.for_any_inputs = keyed("any")
        """For an ONNX file, which declares its inputs."""
        self.by_types, self.by_sizes, self.by_values = keyed(types), keyed(sizes), keyed(values)
        self.in_pytorch = replace(keyed(f"pytorch {types}"), options=replace(spec.options, runtime="torch"))
        """For a model whose ONNX graph would hold the caller's values, and which PyTorch runs instead."""
        self.all = [self.by_values, self.by_sizes, self.by_types, self.for_any_inputs]
        self.all += [self.in_pytorch] if spec.options.runtime == "auto" else []


class OneStep:
    def __init__(
        self, registry: ModelRegistry, dataplane: DataPlane, form: Form, staged: ModelFolder, parts: bytes | None
    ) -> None:
        self._registry, self._dataplane, self._staged = registry, dataplane, staged
        self._spec, self._publication = parse_form(form, runtime="auto")
        self._inputs, self._outputs = form.fields.get("inputs", b""), form.text("outputs")
        self._parts = parts
        self._has_run_staged = False
        self.timing: tuple[float, float] | None = None

    async def answer(self) -> bytes:
        """The reply's JSON.

        It is encoded before the model is published, so that a failure publishes nothing. Its warnings are appended
        afterwards, since `signature_changed` depends on the version that was published.
        """
        is_example = self._inputs and not self._spec.example_sha256s
        try:
            model, reply = await (self._answer() if is_example else self._answer_as_converted())
        finally:
            if self._has_run_staged and self._staged.build(1).exists():  # a cluster's nodes may have copies
                trash = self._registry.store.stage()
                self._staged.build(1).rename(trash.build(1))
                self._registry.pool.forget(trash.path, partial(discard, trash))
        body, name = b"".join(reply.parts), self._publication.name
        warnings = [*model.warnings, *(signature_warnings(self._registry.store, model.id, name) if name else ())]
        return b'%b,"warnings":%b}' % (body[:-1], orjson.dumps(warnings)) if warnings else body

    async def _answer(self) -> _Answer:
        registry, tried = self._registry, set[str]()
        outline = await self._dataplane.offloader.outline(self._inputs)
        values = (await asyncio.to_thread(hashlib.sha256, self._inputs)).hexdigest()
        specs = _Specs(self._spec, bool(self._publication.name), outline.types, outline.sizes, values)

        def untried() -> StoredModel | None:
            return next((m for m in map(registry.match, specs.all) if m and m.id not in tried), None)

        while True:
            while model := untried():
                tried.add(model.id)
                try:
                    return await self._reuse(model)
                except GraphferryError as error:
                    is_usable = registry.store.has(model.id) and not registry.store.find(model.id).withdrawal
                    if is_usable and error.code not in _INPUTS_DO_NOT_FIT:
                        raise
            async with registry.lock(f"one-step {specs.by_types.id}") as lock:
                if not untried():
                    return await self._convert_and_answer(specs, outline.wide, lock)

    async def _answer_as_converted(self) -> _Answer:
        """With examples of its own, or for text or images, the model is the one that /convert stores."""
        registry, spec = self._registry, self._spec
        if not (model := registry.match(spec)):
            async with registry.lock(f"one-step {spec.id}") as lock:
                if not (model := registry.match(spec)):
                    spec = await registry.convert(spec, self._staged, lock, was_wrong=registry.is_stored(spec))
                    answer = await self._run_staged(spec, await self._values(self._staged_model(spec)))
                    await registry.add_converted(spec, self._staged, self._publication)
                    return answer
        return await self._reuse(model)

    async def _reuse(self, model: StoredModel) -> _Answer:
        model = await self._dataplane.build_guard.usable(model)
        reply = await self._run(model, await self._values(model))
        async with self._registry.store.write_lock:
            await self._registry.store.publish(model.id, self._publication)
        return model, reply

    async def _convert_and_answer(self, specs: _Specs, wide: list[str], lock: ModelLock) -> _Answer:
        registry, staged, is_named = self._registry, self._staged, bool(self._publication.name)
        await asyncio.to_thread(staged.example(0).write_bytes, self._inputs)
        was_wrong = any(registry.is_stored(spec) and not registry.match(spec) for spec in specs.all)
        model = await self._convert(specs.by_types, lock, was_wrong=was_wrong)
        values = await self._values(model)
        choices = [specs.by_types, specs.by_sizes]  # the specs under which other callers may reuse it, widest first
        if model.description(graph=False)["source"]["format"] == "onnx":
            choices.insert(0, specs.for_any_inputs)
        fixed = [] if is_named else fixed_arguments(model, values)
        if fixed and self._spec.options.may_fall_back:
            await asyncio.to_thread(remove_tree, staged.build(1))
            model = await self._convert(specs.in_pytorch, lock, was_wrong=False)
            values, choices = await self._values(model), [specs.in_pytorch]
        elif fixed:
            choices = []
        is_declared = bool(signature := self._spec.options.signature) and all(entry.dtype for entry in signature)
        if depends_on_values(model, values) or (not is_declared and is_narrowed_by_a_branch(model, values, wide)):
            choices = []
        free = next((spec for spec in choices if not registry.match(spec)), None)
        spec = free or specs.by_values
        if model.servable.runtime != "torch":
            spec = spec.canonical()
        elif free and not is_named:
            await asyncio.to_thread(redact_warnings, staged, fixed)
        answer = await self._run_staged(spec, values)
        if free and not is_named:
            await asyncio.to_thread(replace_example, staged, values)
        if free or is_named:
            await registry.add_converted(spec, staged, self._publication)
        return answer

    async def _convert(self, spec: BuildSpec, lock: ModelLock, *, was_wrong: bool) -> StoredModel:
        try:
            return self._staged_model(await self._registry.convert(spec, self._staged, lock, was_wrong=was_wrong))
        except GraphferryError as error:
            if error.code == Code.INVALID_INPUT and _RAISED_BY_THE_MODEL.match(error.detail):
                raise GraphferryError(Code.MODEL_FAILED, error.detail) from None  # as for any other inference
            raise

    def _staged_model(self, spec: BuildSpec) -> StoredModel:
        if self._publication.batching is False:
            self._staged.no_batching.touch()
        return self._registry.store.read_folder(spec.id, self._staged)

    async def _run_staged(self, spec: BuildSpec, values: dict[str, Datum]) -> _Answer:
        model, self._has_run_staged = self._staged_model(spec), True
        try:
            return model, await self._run(model, values)
        finally:
            self._registry.pool.scheduler.revoke(model.servable)

    async def _values(self, model: StoredModel) -> dict[str, Datum]:
        return await self._dataplane.offloader.values(model.inputs, self._inputs) if self._inputs else {}

    async def _run(self, model: StoredModel, values: dict[str, Datum]) -> EncodedResponse:
        model = replace(model, warnings=())
        if self._parts and not self._inputs:
            call = PartsCodec(self._dataplane.limits).request(model, self._parts, self._outputs, False)
            answer = await self._dataplane.pipeline.run(call)
        else:
            options = processing_options(model, unpack(self._parts)[1] if self._parts else {})
            call = form_request(model, values, self._outputs, options)
            answer = await self._registry.pool.run(model.servable, call.inputs, call.outputs)
        self.timing = answer.waited, answer.ran
        return await self._dataplane.offloader.encode("form", call.response_options, answer)
