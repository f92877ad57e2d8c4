"""The codecs of `POST /infer`: for a JSON body, and for the `inputs` field of a multipart form."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson

from app.dataplane import types
from app.dataplane.codecs.input_outline import Outline, outline_of
from app.dataplane.codecs.json_depth import check_depth
from app.dataplane.processing.fields import (
    INPUT_KEYS,
    OPTION_KEYS,
    explain_text_input,
    output_names,
    processing_options,
    read_items,
)
from app.dataplane.processing.options import ProcessingOptions
from app.dataplane.sequences import check_has_state, decoding_error, read_step
from app.dataplane.types import EncodedResponse, InferRequest, NeedsOffloadError, RequestMeta, ResponseOptions
from app.errors import bad_request
from app.settings import HttpLimits
from engine.errors import Code, GraphferryError, excerpt
from engine.scheduler.types import InferResult, nbytes
from engine.store.names import ID_PATTERN
from engine.store.reader import StoredModel, StoreReader
from engine.tensors.file_kinds import refuse_media
from engine.tensors.files import NUMPY_MAGIC, REQUEST_KEYS, read_arguments, read_file
from engine.tensors.json_bulk import parse_bulk
from engine.tensors.json_in import parse_json, read_inputs
from engine.tensors.json_out import write_datum
from engine.tensors.ports import Datum, TensorSpec, check_shapes
from engine.tensors.tables import explaining_tables, is_table

_EXAMPLE = '{"model": "net", "inputs": {"x": [[1, 2, 3, 4]]}}'
_MODEL = re.compile(rb'"model"\s*:\s*"([\w.:-]+)"')
_MAX_INLINE_MB = types.MAX_INLINE_BULK_BYTES >> 20
_MAX_INLINE_LABELS = _MAX_INLINE_VALUES = 4096
_KEYS = REQUEST_KEYS | INPUT_KEYS | OPTION_KEYS | {"sequence"}


@dataclass
class JsonCodec:
    limits: HttpLimits

    def guess_model(self, store: StoreReader, meta: RequestMeta, body: bytes) -> StoredModel | None:
        named = _MODEL.search(body[: types.MODEL_SEARCH_BYTES]) or _MODEL.search(body[-types.MODEL_SEARCH_BYTES :])
        return store.find(named[1].decode()) if named else None

    def decode(self, store: StoreReader, meta: RequestMeta, body: bytes, inline: bool) -> InferRequest:
        request = self.parse(store, body, inline, meta.pinned_version)
        if not isinstance(request, dict):
            raise bad_request(f"Expected an object such as {_EXAMPLE}, but got {excerpt(request)}.")
        if request.keys() == {"model", "sequence"} and isinstance(request["model"], str):
            return self._step_request(store, meta, request)
        if (
            not isinstance(request.get("model"), str)
            or len(given := request.keys() & INPUT_KEYS) != 1
            or request.keys() - _KEYS
        ):
            got = ", ".join(f"{excerpt(key)}: {excerpt(value, 20)}" for key, value in list(request.items())[:8])
            raise bad_request(
                f"Expected 'model' as text, 'inputs' and optionally 'outputs', 'timeout' and 'sequence', as in "
                f"{_EXAMPLE}, but got {{{got}}}. "
                "'text' or 'images' may take the place of 'inputs', with 'truncate' and 'top_k'."
            )
        if request.get("sequence") is not None:
            return self._step_request(store, meta, request)
        timeout, model, (key,) = read_timeout(request), store.find(request["model"]), given
        if (processing := processing_options(model, request)) and processing.field:
            values = read_items(model, processing, request[key], key)
        else:
            values = self._values(model.inputs, request[key])
        return _request(model, values, request.get("outputs"), timeout, processing)

    def _step_request(self, store: StoreReader, meta: RequestMeta, fields: dict[str, Any]) -> InferRequest:
        """A request of a sequence. One with no inputs only ends it."""
        step = read_step(fields["model"], fields["sequence"])
        if "inputs" not in fields and (fields.keys() - {"model", "sequence"} or step.start or not step.end):
            raise bad_request("A request of a sequence needs 'inputs', unless it only ends the sequence.")
        try:
            model, step.version = store.find_version(_pinned(step.model, meta.pinned_version))
            check_has_state(model)
            if "inputs" in fields:
                values, timeout = self._values(model.sequence_inputs, fields["inputs"]), read_timeout(fields)
                request = _request(model, values, fields.get("outputs"), timeout, processing_options(model, fields))
                request.outputs = request.outputs or model.sequence_outputs
            else:
                request = _request(model, {}, None, None, None)
        except GraphferryError as error:
            raise decoding_error(error, step, meta.pinned_version) from None
        request.response_options.sequence = step
        return request

    def parse(self, store: StoreReader, body: bytes, inline: bool, version: int | None = None) -> Any:
        if not body.startswith(b"{"):
            refuse_media(body, "The request body")
            if is_table(body):
                raise bad_request("The request body is a CSV file. Send it to /infer as the form field 'inputs'.")
        if len(body) > types.MIN_BULK_BYTES and (request := _parse_large(store, body, inline, version)):
            return request
        check_depth(body, "The request body", self.limits.max_json_depth)
        return parse_json(body, "The request body")

    def encode(self, options: ResponseOptions, result: InferResult, inline: bool) -> EncodedResponse:
        if inline and nbytes(result.outputs) > types.MAX_INLINE_OUTPUT_BYTES:
            raise NeedsOffloadError
        response: dict[str, Any] = {"model": options.model, "runtime": options.runtime}
        if options.warnings:
            response["warnings"] = options.warnings
        response["device"] = result.device
        response["outputs"] = {name: write_datum(value) for name, value in result.outputs.items()}
        if (asked := options.processing) and (labels := asked.labels) and labels.output in result.outputs:
            scores = result.outputs[labels.output]
            if inline and getattr(scores, "size", 0) // len(labels.names) * asked.top_k > _MAX_INLINE_LABELS:
                raise NeedsOffloadError
            response["top"] = labels.top(scores, asked.top_k)
        return EncodedResponse((orjson.dumps(response),))

    def _values(self, specs: Sequence[TensorSpec], inputs: Any) -> dict[str, Datum]:
        try:
            values = read_inputs(specs, inputs, self.limits.max_tensor_mb)
        except GraphferryError as error:
            raise explain_text_input(error, inputs) from None
        check_shapes(specs, values)
        return values


class FormCodec(JsonCodec):
    """The body is a form's `inputs` field, as JSON, NumPy or CSV. `RequestMeta` has the form's other fields."""

    def guess_model(self, store: StoreReader, meta: RequestMeta, body: bytes) -> StoredModel | None:
        return store.find(meta.model)

    def decode(self, store: StoreReader, meta: RequestMeta, body: bytes, inline: bool) -> InferRequest:
        model = store.find(meta.model)
        return form_request(model, self.values(model.inputs, body, inline), meta.outputs, processing_options(model, {}))

    def values(self, specs: Sequence[TensorSpec], field: bytes, inline: bool) -> dict[str, Datum]:
        inputs = self._read(field, partial(read_arguments, names=[spec.name for spec in specs]), inline)
        with explaining_tables([field]):
            return self._values(specs, inputs)

    def outline(self, field: bytes, inline: bool) -> Outline:
        return outline_of(self._read(field, read_file, inline))

    def _read(self, field: bytes, read: Callable[..., Any], inline: bool) -> Any:
        refuse_media(field, "'inputs'")
        is_binary, limit_mb = field.startswith(NUMPY_MAGIC), self.limits.max_body_mb
        if inline and len(field) > (types.MAX_INLINE_BULK_BYTES if is_binary else types.MAX_INLINE_PLAIN_BYTES):
            raise NeedsOffloadError
        if not is_binary:
            check_depth(field, "'inputs'", self.limits.max_json_depth)
        try:
            return read(field, what="'inputs'", limit_mb=min(limit_mb, _MAX_INLINE_MB) if inline else limit_mb)
        except GraphferryError as error:
            if inline and error.code == Code.TOO_LARGE and limit_mb > _MAX_INLINE_MB:
                raise NeedsOffloadError from None
            raise


def form_request(
    model: StoredModel, values: dict[str, Datum], outputs: str | None, processing: ProcessingOptions | None
) -> InferRequest:
    """The response has the model's warnings, since a caller who uploads the file never sees its description."""
    wanted = parse_json(outputs, "'outputs'") if outputs and outputs[0] == "[" else outputs
    request = _request(model, values, wanted, None, processing)
    request.response_options.warnings = model.warnings
    return request


def _request(
    model: StoredModel,
    values: dict[str, Datum],
    outputs: Any,
    timeout: float | None,
    processing: ProcessingOptions | None,
) -> InferRequest:
    wanted = None if outputs is None else _wanted_outputs(output_names(model, processing), outputs)
    options = ResponseOptions(model.id, runtime=model.servable.runtime, processing=processing)
    return InferRequest(model, values, wanted, timeout, options)


def read_timeout(request: dict[str, Any]) -> float | None:
    timeout: float | None = request.get("timeout")
    if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < 1e9):
        raise bad_request(f"'timeout' must be a positive number of seconds, not {excerpt(timeout)}.")
    return timeout


def _pinned(reference: str, version: int | None) -> str:
    is_id = ID_PATTERN.fullmatch(reference)
    return reference if version is None or is_id else f"{reference.partition(':')[0]}:{version}"


def _parse_large(store: StoreReader, body: bytes, inline: bool, version: int | None) -> dict[str, Any] | None:
    def inputs_of(reference: str) -> Sequence[TensorSpec]:
        try:
            return store.find(_pinned(reference, version)).sequence_inputs
        except GraphferryError as error:
            if b'"sequence"' in body:  # the error may then be another, once the whole body is read
                raise LookupError from error
            raise

    if inline and len(body) > types.MAX_INLINE_BULK_BYTES:
        raise NeedsOffloadError
    request = parse_bulk(body, inputs_of)
    if inline and request is None and len(body) > types.MAX_INLINE_PLAIN_BYTES and not _is_few_strings(body):
        raise NeedsOffloadError
    return request


def _is_few_strings(body: bytes) -> bool:
    """Whether it has so few values that it parses quickly whatever its size, as images in base64 do."""
    return body.count(b",") + body.count(b"[") < _MAX_INLINE_VALUES


def _wanted_outputs(names: list[str], outputs: Any) -> list[str]:
    outputs = [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(outputs, list) or not outputs:
        raise bad_request(f"'outputs' must name one or more outputs in a list, not {excerpt(outputs)}.")
    types.check_outputs(names, outputs)
    return [name for name in names if name in outputs]
