"""The codec of the Open Inference Protocol's `POST /v2/models/{name}/infer`, with its binary tensor extension."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from app.dataplane import types
from app.dataplane.codecs.json_depth import check_depth
from app.dataplane.codecs.oip_plans import Plan, plan_for
from app.dataplane.codecs.oip_tensors import DATATYPES, classify, read_binary, reshape_output, write_binary
from app.dataplane.sequences import TRITON_FIELDS, decoding_error, read_triton_step
from app.dataplane.types import (
    EncodedResponse,
    InferRequest,
    NeedsOffloadError,
    RequestedOutput,
    RequestMeta,
    ResponseOptions,
)
from app.errors import bad_request
from app.settings import HttpLimits
from engine.errors import GraphferryError, excerpt
from engine.scheduler.types import InferResult, nbytes
from engine.store.names import ID_PATTERN
from engine.store.reader import StoredModel, StoreReader
from engine.tensors.dtypes import Array, name_of
from engine.tensors.file_kinds import refuse_media
from engine.tensors.json_bulk import BulkReader, fields_of, read_bulk
from engine.tensors.json_in import parse_json, read_tensor
from engine.tensors.json_out import write_data
from engine.tensors.ports import Datum, invalid_input

_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}
_MAX_INLINE_STRINGS = 1024
_VARYING_KEYS = re.compile(rb'"data"|"id"|"sequence_|\\u')
"""The keys whose values differ between a client's requests, or an escape that might spell one of them."""


def find_model(store: StoreReader, name: str, version: str | None) -> tuple[StoredModel, int]:
    """The model and its version. An id is treated as a name whose only version is 1."""
    is_reference = version is None or (version == "1" and ID_PATTERN.fullmatch(name))
    return store.find_version(name if is_reference else f"{name}:{version}")


@dataclass
class OipCodec:
    limits: HttpLimits

    def guess_model(self, store: StoreReader, meta: RequestMeta, body: bytes) -> StoredModel | None:
        return find_model(store, meta.model, meta.version)[0]

    def decode(self, store: StoreReader, meta: RequestMeta, body: bytes, inline: bool) -> InferRequest:
        end = len(body) if meta.json_length is None else _json_length(meta.json_length, len(body))
        text, limits = body if end == len(body) else body[:end], self.limits
        try:
            skeleton, data, request_id, sequence = _split_request(text, limits.max_json_depth, inline)
        except (GraphferryError, NeedsOffloadError):
            if b'"sequence_id"' not in text:
                self.guess_model(store, meta, body)  # an unknown model is reported first
            raise
        reference = meta.model if meta.version is None else f"{meta.model}:{meta.version}"
        step, pinned = read_triton_step(reference, sequence) if sequence else None, meta.pinned_version
        try:
            model, version = find_model(store, meta.model, meta.version if pinned is None else str(pinned))
            plan = plan_for(model, skeleton, limits.max_json_depth, limits.max_tensor_mb, step is not None)
        except GraphferryError as error:
            raise decoding_error(error, step, pinned) from None
        if step:
            step.version = version
        if plan.binary_size != len(body) - end:
            raise bad_request(
                f"The inputs declare {plan.binary_size} bytes of binary data, but {len(body) - end} follow the JSON. "
                "Check binary_data_size and the header Inference-Header-Content-Length."
            )
        inputs = _read_inputs(plan, data, memoryview(body)[end:], inline)
        options = ResponseOptions(meta.model, version, request_id or plan.id, plan.outputs, sequence=step)
        return InferRequest(model, inputs, plan.wanted, plan.timeout, options)

    def encode(self, options: ResponseOptions, result: InferResult, inline: bool) -> EncodedResponse:
        entries, blocks = [], []
        for output, array in output_tensors(options, result, inline):
            datatype = DATATYPES[name_of(array.dtype)]
            entry: dict[str, Any] = {"name": output.name, "datatype": datatype, "shape": array.shape}
            if output.is_binary:
                blocks.append(write_binary(array))
                entry["parameters"] = {"binary_data_size": len(blocks[-1])}
            else:
                entry["data"] = orjson.Fragment(write_data(array.ravel()))
            entries.append(entry)
        response = {"model_name": options.model, "model_version": str(options.version), "outputs": entries}
        if options.request_id:
            response["id"] = options.request_id
        text = orjson.dumps(response)
        return EncodedResponse((text, *blocks), len(text) if blocks else None)


def output_tensors(
    options: ResponseOptions, result: InferResult, inline: bool
) -> Iterator[tuple[RequestedOutput, Array]]:
    """Each requested output, as the client is to see it."""
    for output in options.outputs:
        array = result.outputs[output.port]
        if isinstance(array, list):  # of strings, as `TensorSpec.as_tensor` describes
            if inline and len(array) > _MAX_INLINE_STRINGS:
                raise NeedsOffloadError
            array = np.array([text for item in array for text in np.ravel(np.asarray(item))], object)
        if not isinstance(array, np.ndarray):  # an optional output that is absent
            continue
        is_copied = output.classes or not output.is_binary or array.dtype.hasobject
        if inline and is_copied and nbytes(array) > types.MAX_INLINE_OUTPUT_BYTES:
            raise NeedsOffloadError
        if output.reshape:
            array = reshape_output(output.name, array, *output.reshape, output.has_batch_axis)
        if output.classes:
            array = classify(array, output.classes, output.has_batch_axis, output.labels)
        yield output, array


def _json_length(header: str, body_length: int) -> int:
    if not (header.isascii() and header.isdigit() and len(header) < 20 and 0 < int(header) <= body_length):
        raise bad_request(
            f"Inference-Header-Content-Length must be the length of the body's JSON, from 1 to {body_length}, "
            f"not {excerpt(header)}."
        )
    return int(header)


def _split_request(text: bytes, max_depth: int, inline: bool) -> tuple[bytes, list[Any], str | None, dict[str, Any]]:
    """The JSON that a client repeats, and the parts that vary: each input's `data`, the id, and the sequence."""
    if inline and len(text) > types.MAX_INLINE_BULK_BYTES:
        raise NeedsOffloadError
    if len(text) <= types.MIN_BULK_BYTES and text.endswith(b"}") and not _VARYING_KEYS.search(text):
        return text, [], None, {}
    request = read_bulk(text, _read_in_bulk, max_depth) if len(text) > types.MIN_BULK_BYTES else None
    if request is None:
        if inline and len(text) > types.MAX_INLINE_PLAIN_BYTES:
            raise NeedsOffloadError
        refuse_media(text, "The request body")
        check_depth(text, "The request body", max_depth)
        request = parse_json(text, "The request body")
    try:
        data = [entry.pop("data", None) for entry in request["inputs"]]
        request_id = request.pop("id") if type(request.get("id")) is str else None
    except (TypeError, KeyError, AttributeError):  # `plan_for` reports the error
        return b"null", [], None, {}
    parameters: Any = request.get("parameters")
    given = parameters.keys() & TRITON_FIELDS if isinstance(parameters, dict) else set()
    sequence = {name: parameters.pop(name) for name in given}
    try:
        orjson.dumps(request_id)
        return orjson.dumps(request), data, request_id, sequence
    except orjson.JSONEncodeError as error:
        raise bad_request(f"The request has a value that cannot be used: {error}.") from None


def _read_in_bulk(reader: BulkReader, document: Any, max_depth: int) -> dict[str, Any]:
    def read_input(entry: Any) -> dict[str, Any]:
        fields = {key: reader.plain(value) for key, value in fields_of(entry) if key != "data"}
        if "data" in entry:  # it is three levels down
            fields["data"] = reader.numbers(entry["data"], _DTYPES[fields["datatype"]], max_depth - 3)
        return fields

    request = {key: reader.plain(value) for key, value in fields_of(document) if key != "inputs"}
    return request | {"inputs": [read_input(entry) for entry in reader.items(document["inputs"])]}


def _read_inputs(plan: Plan, data: list[Any], binary: memoryview, inline: bool) -> dict[str, Datum]:
    inputs: dict[str, Datum] = {}
    start = 0
    for position, (name, dtype, shape, size, port, reshape) in enumerate(plan.inputs):
        values = data[position] if data else None
        if (size is None) == (values is None):
            raise invalid_input(f"Input {name!r} needs either 'data' or the parameter binary_data_size, and not both.")
        if size is None:
            array = read_tensor(name, {"shape": list(shape), "data": values}, dtype)
        elif inline and dtype == "string" and size > types.MAX_INLINE_PLAIN_BYTES:
            raise NeedsOffloadError
        else:
            array = read_binary(name, dtype, shape, binary[start : start + size])
            start += size
        inputs[port] = array if reshape is None else array.reshape(reshape)
    return inputs
