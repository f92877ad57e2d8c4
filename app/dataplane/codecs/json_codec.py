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
from app.dataplane.types import EncodedResponse, InferRequest, NeedsOffloadError, RequestMeta, ResponseOptions
from app.errors import bad_request
from app.settings import HttpLimits
from engine.errors import Code, GraphferryError, excerpt
from engine.scheduler.types import InferResult, nbytes
from engine.store.reader import StoredModel, StoreReader
from engine.tensors.files import NUMPY_MAGIC, REQUEST_KEYS, read_arguments, read_file
from engine.tensors.json_bulk import parse_bulk
from engine.tensors.json_in import parse_json, read_inputs
from engine.tensors.json_out import write_datum
from engine.tensors.ports import Datum, TensorSpec, check_shapes

_EXAMPLE = '{"model": "net", "inputs": {"x": [[1, 2, 3, 4]]}}'
_MODEL = re.compile(rb'"model"\s*:\s*"([\w.:-]+)"')
_MAX_INLINE_MB = types.MAX_INLINE_BULK_BYTES >> 20


@dataclass
class JsonCodec:
    limits: HttpLimits

    def guess_model(self, store: StoreReader, meta: RequestMeta, body: bytes) -> StoredModel | None:
        named = _MODEL.search(body[: types.MODEL_SEARCH_BYTES]) or _MODEL.search(body[-types.MODEL_SEARCH_BYTES :])
        return store.find(named[1].decode()) if named else None

    def decode(self, store: StoreReader, meta: RequestMeta, body: bytes, inline: bool) -> InferRequest:
        request = _parse_large(store, body, inline) if len(body) > types.MIN_BULK_BYTES else None
        if not request:
            check_depth(body, "The request body", self.limits.max_json_depth)
            request = parse_json(body, "The request body")
        if not isinstance(request, dict):
            raise bad_request(f"Expected an object such as {_EXAMPLE}, but got {excerpt(request)}.")
        if not isinstance(request.get("model"), str) or "inputs" not in request or request.keys() - REQUEST_KEYS:
            got = ", ".join(f"{excerpt(key)}: {excerpt(value, 20)}" for key, value in list(request.items())[:8])
            raise bad_request(
                f"Expected 'model' as text, 'inputs' and optionally 'outputs' and 'timeout', as in {_EXAMPLE}, "
                f"but got {{{got}}}."
            )
        timeout = request.get("timeout")
        if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < 1e9):
            raise bad_request(f"'timeout' must be a positive number of seconds, not {excerpt(timeout)}.")
        model = store.find(request["model"])
        return _request(model, self._values(model.inputs, request["inputs"]), request.get("outputs"), timeout)

    def encode(self, options: ResponseOptions, result: InferResult, inline: bool) -> EncodedResponse:
        if inline and nbytes(result.outputs) > types.MAX_INLINE_OUTPUT_BYTES:
            raise NeedsOffloadError
        response: dict[str, Any] = {"model": options.model, "runtime": options.runtime}
        if options.warnings:
            response["warnings"] = options.warnings
        response["device"] = result.device
        response["outputs"] = {name: write_datum(value) for name, value in result.outputs.items()}
        return EncodedResponse((orjson.dumps(response),))

    def _values(self, specs: Sequence[TensorSpec], inputs: Any) -> dict[str, Datum]:
        values = read_inputs(specs, inputs, self.limits.max_tensor_mb)
        check_shapes(specs, values)
        return values


class FormCodec(JsonCodec):
    """The body is a form's `inputs` field, as JSON or a NumPy file. `RequestMeta` has the form's other fields."""

    def guess_model(self, store: StoreReader, meta: RequestMeta, body: bytes) -> StoredModel | None:
        return store.find(meta.model)

    def decode(self, store: StoreReader, meta: RequestMeta, body: bytes, inline: bool) -> InferRequest:
        model = store.find(meta.model)
        return form_request(model, self.values(model.inputs, body, inline), meta.outputs)

    def values(self, specs: Sequence[TensorSpec], field: bytes, inline: bool) -> dict[str, Datum]:
        return self._values(specs, self._read(field, partial(read_arguments, names=[s.name for s in specs]), inline))

    def outline(self, field: bytes, inline: bool) -> Outline:
        return outline_of(self._read(field, read_file, inline))

    def _read(self, field: bytes, read: Callable[..., Any], inline: bool) -> Any:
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


def form_request(model: StoredModel, values: dict[str, Datum], outputs: str | None) -> InferRequest:
    """The response has the model's warnings, since a caller who uploads the file never sees its description."""
    wanted = parse_json(outputs, "'outputs'") if outputs and outputs[0] == "[" else outputs
    request = _request(model, values, wanted, None)
    request.response_options.warnings = model.warnings
    return request


def _request(model: StoredModel, values: dict[str, Datum], outputs: Any, timeout: float | None) -> InferRequest:
    wanted = None if outputs is None else _wanted_outputs(model, outputs)
    return InferRequest(model, values, wanted, timeout, ResponseOptions(model.id, runtime=model.servable.runtime))


def _parse_large(store: StoreReader, body: bytes, inline: bool) -> dict[str, Any] | None:
    if inline and len(body) > types.MAX_INLINE_BULK_BYTES:
        raise NeedsOffloadError
    request = parse_bulk(body, lambda reference: store.find(reference).inputs)
    if inline and request is None and len(body) > types.MAX_INLINE_PLAIN_BYTES:
        raise NeedsOffloadError
    return request


def _wanted_outputs(model: StoredModel, outputs: Any) -> list[str]:
    outputs = [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(outputs, list) or not outputs:
        raise bad_request(f"'outputs' must name one or more outputs in a list, not {excerpt(outputs)}.")
    names = [spec.name for spec in model.outputs]
    types.check_outputs(names, outputs)
    return [name for name in names if name in outputs]
