"""The bodies of `POST /infer`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from app import calls
from app.calls import Call, Envelope, Reply, TooSlowError, check_outputs
from app.front_config import FrontConfig
from app.json_depth import check_depth
from app.outline import Outline, outline_of
from app.problems import bad_request
from engine.errors import Code, GraphferryError, excerpt
from engine.pool.job import Answer, weigh
from engine.store.shelf import Shelf, StoredModel
from engine.tensors.files import NUMPY_MAGIC, read_arguments
from engine.tensors.json_bulk import parse_bulk
from engine.tensors.json_in import parse_json, read_inputs
from engine.tensors.json_out import write_datum
from engine.tensors.ports import Datum, Port, check_shapes

_KEYS = frozenset(("model", "inputs", "outputs", "timeout"))
_EXAMPLE = '{"model": "net", "inputs": {"x": [[1, 2, 3, 4]]}}'
_MODEL = re.compile(rb'"model"\s*:\s*"([\w.:-]+)"')
_SEARCHED = 512
"""At each end of a body, for its model."""
_QUICKLY_EXPANDED_MB = calls.MOST_BULK_BYTES >> 20


@dataclass
class Json:
    config: FrontConfig

    def guess_model(self, shelf: Shelf, envelope: Envelope, body: bytes) -> StoredModel | None:
        named = _MODEL.search(body[:_SEARCHED]) or _MODEL.search(body[-_SEARCHED:])
        return shelf.find(named[1].decode()) if named else None

    def decode(self, shelf: Shelf, envelope: Envelope, body: bytes, hurry: bool) -> Call:
        request = _parse_long(shelf, body, hurry) if len(body) > calls.BULK_BYTES else None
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
        model = shelf.find(request["model"])
        return _call(model, self._values(model.inputs, request["inputs"]), request.get("outputs"), timeout)

    def encode(self, style: Any, answer: Answer, hurry: bool) -> Reply:
        if hurry and weigh(answer.outputs) > calls.MOST_WRITTEN_BYTES:
            raise TooSlowError
        written = {name: write_datum(value) for name, value in answer.outputs.items()}
        text = orjson.dumps({**style, "device": answer.device, "outputs": written})
        return Reply(200, calls.JSON_FIELDS, (text,))

    def _values(self, ports: Sequence[Port], inputs: Any) -> dict[str, Datum]:
        values = read_inputs(ports, inputs, self.config.max_tensor_mb)
        check_shapes(ports, values)
        return values


class FormField(Json):
    """The body is a form's `inputs`, and the envelope has the rest."""

    def guess_model(self, shelf: Shelf, envelope: Envelope, body: bytes) -> StoredModel | None:
        return shelf.find(envelope.model)

    def decode(self, shelf: Shelf, envelope: Envelope, body: bytes, hurry: bool) -> Call:
        model = shelf.find(envelope.model)
        return form_call(model, self.values(model.inputs, body, hurry), envelope.outputs)

    def values(self, ports: Sequence[Port], field: bytes, hurry: bool) -> dict[str, Datum]:
        return self._values(ports, self._read(field, [port.name for port in ports], hurry))

    def outline(self, field: bytes, hurry: bool) -> Outline:
        return outline_of(self._read(field, [], hurry))

    def _read(self, field: bytes, names: list[str], hurry: bool) -> Any:
        is_binary, limit_mb = field.startswith(NUMPY_MAGIC), self.config.max_body_mb
        if hurry and len(field) > (calls.MOST_BULK_BYTES if is_binary else calls.MOST_PLAIN_BYTES):
            raise TooSlowError
        if not is_binary:
            check_depth(field, "'inputs'", self.config.max_json_depth)
        try:
            return read_arguments(field, names, "'inputs'", min(limit_mb, _QUICKLY_EXPANDED_MB) if hurry else limit_mb)
        except GraphferryError as error:
            if hurry and error.code == Code.TOO_LARGE and limit_mb > _QUICKLY_EXPANDED_MB:
                raise TooSlowError from None
            raise


def form_call(model: StoredModel, values: dict[str, Datum], outputs: str | None) -> Call:
    """The reply has the model's warnings, since a caller who sends the file never sees its description."""
    call = _call(model, values, parse_json(outputs, "'outputs'") if outputs and outputs[0] == "[" else outputs)
    if model.warnings:
        call.style["warnings"] = model.warnings
    return call


def _call(model: StoredModel, values: dict[str, Datum], outputs: Any, timeout: float | None = None) -> Call:
    wanted = None if outputs is None else _wanted(model, outputs)
    return Call(model, values, wanted, timeout, {"model": model.id, "runtime": model.servable.runtime})


def _parse_long(shelf: Shelf, body: bytes, hurry: bool) -> dict[str, Any] | None:
    if hurry and len(body) > calls.MOST_BULK_BYTES:
        raise TooSlowError
    request = parse_bulk(body, lambda reference: shelf.find(reference).inputs)
    if hurry and request is None and len(body) > calls.MOST_PLAIN_BYTES:
        raise TooSlowError
    return request


def _wanted(model: StoredModel, outputs: Any) -> list[str]:
    outputs = [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(outputs, list) or not outputs:
        raise bad_request(f"'outputs' must name one or more outputs in a list, not {excerpt(outputs)}.")
    check_outputs(model, outputs)
    return [port.name for port in model.outputs if port.name in outputs]
