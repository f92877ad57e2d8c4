"""The bodies of `POST /infer`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from app.dataplane import types
from app.dataplane.codecs.input_outline import Outline, outline_of
from app.dataplane.codecs.json_depth import check_depth
from app.dataplane.types import EncodedResponse, InferRequest, NeedsOffloadError, RequestMeta, check_outputs
from app.http.errors import bad_request
from app.settings import HttpLimits
from engine.errors import Code, GraphferryError, excerpt
from engine.scheduler.types import InferResult, nbytes
from engine.store.reader import StoredModel, StoreReader
from engine.tensors.files import NUMPY_MAGIC, read_arguments
from engine.tensors.json_bulk import parse_bulk
from engine.tensors.json_in import parse_json, read_inputs
from engine.tensors.json_out import write_datum
from engine.tensors.ports import Datum, TensorSpec, check_shapes

_KEYS = frozenset(("model", "inputs", "outputs", "timeout"))
_EXAMPLE = '{"model": "net", "inputs": {"x": [[1, 2, 3, 4]]}}'
_MODEL = re.compile(rb'"model"\s*:\s*"([\w.:-]+)"')
_SEARCHED = 512
"""At each end of a body, for its model."""
_QUICKLY_EXPANDED_MB = types.MOST_BULK_BYTES >> 20


@dataclass
class Json:
    config: HttpLimits

    def guess_model(self, store: StoreReader, envelope: RequestMeta, body: bytes) -> StoredModel | None:
        named = _MODEL.search(body[:_SEARCHED]) or _MODEL.search(body[-_SEARCHED:])
        return store.find(named[1].decode()) if named else None

    def decode(self, store: StoreReader, envelope: RequestMeta, body: bytes, hurry: bool) -> InferRequest:
        request = _parse_long(store, body, hurry) if len(body) > types.BULK_BYTES else None
        if not request:
            check_depth(body, "The request body", self.config.max_json_depth)
            request = parse_json(body, "The request body")
        if not isinstance(request, dict):
            raise bad_request(f"Expected an object such as {_EXAMPLE}, but got {excerpt(request)}.")
        if not isinstance(request.get("model"), str) or "inputs" not in request or not _KEYS.issuperset(request):
            got = ", ".join(f"{excerpt(key)}: {excerpt(value, 20)}" for key, value in list(request.items())[:8])
            raise bad_request(
                f"Expected 'model' as text, 'inputs' and optionally 'outputs' and 'timeout', as in {_EXAMPLE}, "
                f"but got {{{got}}}."
            )
        timeout = request.get("timeout")
        if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < 1e9):
            raise bad_request(f"'timeout' must be a positive number of seconds, not {excerpt(timeout)}.")
        model = store.find(request["model"])
        return _call(model, self._values(model.inputs, request["inputs"]), request.get("outputs"), timeout)

    def encode(self, style: Any, answer: InferResult, hurry: bool) -> EncodedResponse:
        if hurry and nbytes(answer.outputs) > types.MOST_WRITTEN_BYTES:
            raise NeedsOffloadError
        written = {name: write_datum(value) for name, value in answer.outputs.items()}
        text = orjson.dumps({**style, "device": answer.device, "outputs": written})
        return EncodedResponse(200, types.JSON_FIELDS, (text,))

    def _values(self, ports: Sequence[TensorSpec], inputs: Any) -> dict[str, Datum]:
        values = read_inputs(ports, inputs, self.config.max_tensor_mb)
        check_shapes(ports, values)
        return values


class FormField(Json):
    """The body is a form's `inputs`, and the envelope has the rest."""

    def guess_model(self, store: StoreReader, envelope: RequestMeta, body: bytes) -> StoredModel | None:
        return store.find(envelope.model)

    def decode(self, store: StoreReader, envelope: RequestMeta, body: bytes, hurry: bool) -> InferRequest:
        model = store.find(envelope.model)
        return form_call(model, self.values(model.inputs, body, hurry), envelope.outputs)

    def values(self, ports: Sequence[TensorSpec], field: bytes, hurry: bool) -> dict[str, Datum]:
        return self._values(ports, self._read(field, [port.name for port in ports], hurry))

    def outline(self, field: bytes, hurry: bool) -> Outline:
        return outline_of(self._read(field, [], hurry))

    def _read(self, field: bytes, names: list[str], hurry: bool) -> Any:
        is_binary, limit_mb = field.startswith(NUMPY_MAGIC), self.config.max_body_mb
        if hurry and len(field) > (types.MOST_BULK_BYTES if is_binary else types.MOST_PLAIN_BYTES):
            raise NeedsOffloadError
        if not is_binary:
            check_depth(field, "'inputs'", self.config.max_json_depth)
        try:
            return read_arguments(field, names, "'inputs'", min(limit_mb, _QUICKLY_EXPANDED_MB) if hurry else limit_mb)
        except GraphferryError as error:
            if hurry and error.code == Code.TOO_LARGE and limit_mb > _QUICKLY_EXPANDED_MB:
                raise NeedsOffloadError from None
            raise


def form_call(model: StoredModel, values: dict[str, Datum], outputs: str | None) -> InferRequest:
    """The reply has the model's warnings, since a caller who sends the file never sees its description."""
    call = _call(model, values, parse_json(outputs, "'outputs'") if outputs and outputs[0] == "[" else outputs)
    if model.warnings:
        call.style["warnings"] = model.warnings
    return call


def _call(model: StoredModel, values: dict[str, Datum], outputs: Any, timeout: float | None = None) -> InferRequest:
    wanted = None if outputs is None else _wanted(model, outputs)
    return InferRequest(model, values, wanted, timeout, {"model": model.id, "runtime": model.servable.runtime})


def _parse_long(store: StoreReader, body: bytes, hurry: bool) -> dict[str, Any] | None:
    if hurry and len(body) > types.MOST_BULK_BYTES:
        raise NeedsOffloadError
    request = parse_bulk(body, lambda reference: store.find(reference).inputs)
    if hurry and request is None and len(body) > types.MOST_PLAIN_BYTES:
        raise NeedsOffloadError
    return request


def _wanted(model: StoredModel, outputs: Any) -> list[str]:
    outputs = [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(outputs, list) or not outputs:
        raise bad_request(f"'outputs' must name one or more outputs in a list, not {excerpt(outputs)}.")
    check_outputs(model, outputs)
    return [port.name for port in model.outputs if port.name in outputs]
