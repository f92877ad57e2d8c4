"""The bodies of `POST /v2/models/{name}/infer`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import simdjson

from app.dataplane import types
from app.dataplane.codecs.json_depth import check_depth
from app.dataplane.codecs.oip_plans import Plan, plan_for
from app.dataplane.codecs.oip_tensors import DATATYPES, classify, read_binary, reshape_output, write_binary
from app.dataplane.types import EncodedResponse, InferRequest, NeedsOffloadError, RequestMeta
from app.http.errors import bad_request
from app.settings import HttpLimits
from engine.errors import excerpt
from engine.scheduler.types import InferResult, nbytes
from engine.store.names import ID_PATTERN
from engine.store.reader import StoredModel, StoreReader
from engine.tensors.dtypes import name_of
from engine.tensors.json_bulk import fields_of, hides_a_list
from engine.tensors.json_in import parse_json, read_tensor
from engine.tensors.json_out import write_data
from engine.tensors.ports import Datum, invalid_input

_BINARY_FIELDS = b"content-type: application/octet-stream\r\ninference-header-content-length: %d\r\n"
_VARYING = re.compile(rb'"data"|"id"|\\u')
"""The keys of what a client does not repeat, which an escape may hide."""


def find(store: StoreReader, name: str, version: str | None) -> tuple[StoredModel, int]:
    """An id stands for a model with the one version 1."""
    is_whole = version is None or (version == "1" and ID_PATTERN.fullmatch(name))
    return store.find_version(name if is_whole else f"{name}:{version}")


@dataclass
class V2:
    config: HttpLimits

    def guess_model(self, store: StoreReader, envelope: RequestMeta, body: bytes) -> StoredModel | None:
        return find(store, envelope.model, envelope.version)[0]

    def decode(self, store: StoreReader, envelope: RequestMeta, body: bytes, hurry: bool) -> InferRequest:
        model, version = find(store, envelope.model, envelope.version)
        end = len(body) if envelope.json_length is None else _json_length(envelope.json_length, len(body))
        text, config = body if end == len(body) else body[:end], self.config
        outline, data, request_id = _take_apart(text, config.max_json_depth, hurry)
        plan = plan_for(model, outline, config.max_json_depth, config.max_tensor_mb)
        if plan.binary_size != len(body) - end:
            raise bad_request(
                f"The inputs declare {plan.binary_size} bytes of binary data, but {len(body) - end} follow the JSON. "
                "Check binary_data_size and the header Inference-Header-Content-Length."
            )
        inputs = _read(plan, data, memoryview(body)[end:], hurry)
        style = envelope.model, version, request_id or plan.id, plan.outputs
        return InferRequest(model, inputs, plan.wanted, plan.timeout, style)

    def encode(self, style: Any, answer: InferResult, hurry: bool) -> EncodedResponse:
        name, version, request_id, outputs = style
        entries, blocks = [], []
        for output, port, is_binary, reshape, classes in outputs:
            array = answer.outputs[port]
            if not isinstance(array, np.ndarray):  # an optional output that is absent
                continue
            is_copied = classes or not is_binary or array.dtype.hasobject
            if hurry and is_copied and nbytes(array) > types.MOST_WRITTEN_BYTES:
                raise NeedsOffloadError
            if reshape:
                array = reshape_output(output, array, *reshape)
            if classes:
                array = classify(array, *classes)
            entry = {"name": output, "datatype": DATATYPES[name_of(array.dtype)], "shape": array.shape}
            if is_binary:
                blocks.append(write_binary(array))
                entry["parameters"] = {"binary_data_size": len(blocks[-1])}
            else:
                entry["data"] = orjson.Fragment(write_data(array.ravel()))
            entries.append(entry)
        reply = {"model_name": name, "model_version": str(version), "outputs": entries}
        if request_id:
            reply["id"] = request_id
        text = orjson.dumps(reply)
        return EncodedResponse(200, _BINARY_FIELDS % len(text) if blocks else types.JSON_FIELDS, (text, *blocks))


def _json_length(header: str, most: int) -> int:
    if not (header.isascii() and header.isdigit() and len(header) < 20 and 0 < int(header) <= most):
        raise bad_request(
            f"Inference-Header-Content-Length must be the length of the body's JSON, from 1 to {most}, "
            f"not {excerpt(header)}."
        )
    return int(header)


def _take_apart(text: bytes, most_depth: int, hurry: bool) -> tuple[bytes, list[Any], str | None]:
    """What a client repeats, and what it does not: each input's `data`, and the id."""
    if hurry and len(text) > types.MOST_BULK_BYTES:
        raise NeedsOffloadError
    if len(text) <= types.BULK_BYTES and text.endswith(b"}") and not _VARYING.search(text):
        return text, [], None
    request = _parse_bulk(text) if len(text) > types.BULK_BYTES else None
    if request is None:
        if hurry and len(text) > types.MOST_PLAIN_BYTES:
            raise NeedsOffloadError
        check_depth(text, "The request body", most_depth)
        request = parse_json(text, "The request body")
    try:
        data = [entry.pop("data", None) for entry in request["inputs"]]
        request_id = request.pop("id") if type(request.get("id")) is str else None
    except (TypeError, KeyError, AttributeError):  # the plan says what is wrong
        return b"null", [], None
    try:
        orjson.dumps(request_id)
        return orjson.dumps(request), data, request_id
    except orjson.JSONEncodeError as error:
        raise bad_request(f"The request has a value that cannot be used: {error}.") from None


def _parse_bulk(text: bytes) -> dict[str, Any] | None:
    """The request with each flat list of numbers as an array, or None where anything is unusual."""
    try:
        document: Any = simdjson.Parser().parse(text)
        request = {key: _plain(value) for key, value in fields_of(document) if key != "inputs"}
        entries = list(document["inputs"])
        request["inputs"] = [
            {key: _plain(item) for key, item in fields_of(entry) if key != "data"} for entry in entries
        ]
        lists = orjson.dumps(request).count(b"[")
        for entry, fields in zip(entries, request["inputs"], strict=True):
            if "data" in entry:
                code = "d" if "FP" in fields["datatype"] else "i"
                fields["data"] = np.frombuffer(entry["data"].as_buffer(of_type=code), "f8" if code == "d" else "i8")
                lists += 1
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError, AttributeError):
        return None
    return None if hides_a_list(text, lists) else request


def _plain(value: Any) -> Any:
    return orjson.loads(value.mini) if isinstance(value, simdjson.Array | simdjson.Object) else value


def _read(plan: Plan, data: list[Any], binary: memoryview, hurry: bool) -> dict[str, Datum]:
    inputs: dict[str, Datum] = {}
    start = 0
    for position, (name, dtype, shape, size, port, reshape) in enumerate(plan.inputs):
        values = data[position] if data else None
        if (size is None) == (values is None):
            raise invalid_input(f"Input {name!r} needs either 'data' or the parameter binary_data_size, and not both.")
        if size is None:
            array = read_tensor(name, {"shape": list(shape), "data": values}, dtype)
        elif hurry and dtype == "string" and size > types.MOST_PLAIN_BYTES:
            raise NeedsOffloadError
        else:
            array = read_binary(name, dtype, shape, binary[start : start + size])
            start += size
        inputs[port] = array if reshape is None else array.reshape(reshape)
    return inputs
