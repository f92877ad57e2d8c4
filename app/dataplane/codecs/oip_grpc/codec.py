"""The codec of gRPC's `ModelInfer`. It rewrites a request in `/v2`'s binary form, so that one codec checks both."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from app.dataplane import types
from app.dataplane.codecs.oip import OipCodec, find_model, output_tensors
from app.dataplane.codecs.oip_grpc import wire
from app.dataplane.codecs.oip_grpc.messages import message_class, parse
from app.dataplane.codecs.oip_tensors import DATATYPES, write_binary
from app.dataplane.types import EncodedResponse, InferRequest, NeedsOffloadError, RequestMeta, ResponseOptions
from app.errors import bad_request
from app.settings import HttpLimits
from engine.errors import excerpt
from engine.scheduler.types import InferResult
from engine.store.reader import StoredModel, StoreReader
from engine.tensors.dtypes import name_of
from engine.tensors.json_in import MAX_RANK, convert
from engine.tensors.ports import invalid_input, show_shape

_CONTENTS = {
    DATATYPES[dtype]: (dtype, field, wide)
    for field, wide, dtypes in (
        ("bool_contents", np.bool_, ["bool"]),
        ("int_contents", np.int32, ["int8", "int16", "int32"]),
        ("int64_contents", np.int64, ["int64"]),
        ("uint_contents", np.uint32, ["uint8", "uint16", "uint32"]),
        ("uint64_contents", np.uint64, ["uint64"]),
        ("fp32_contents", np.float32, ["float32"]),
        ("fp64_contents", np.float64, ["float64"]),
        ("bytes_contents", object, ["string"]),
    )
    for dtype in dtypes
}
"""For each datatype that has typed contents: its dtype, its field, and that field's own type."""
_RAW_OUTPUT_CONTENTS = 6
_MAX_CACHED_BYTES, _MAX_INLINE_TENSORS = 2048, 1024


class GrpcCodec:
    def __init__(self, limits: HttpLimits) -> None:
        self._oip = OipCodec(limits)

    def guess_model(self, store: StoreReader, meta: RequestMeta, body: bytes) -> StoredModel | None:
        name, version, _ = wire.read_head(wire.split_request(body).head)
        return find_model(store, name, version)[0]

    def decode(self, store: StoreReader, meta: RequestMeta, body: bytes, inline: bool) -> InferRequest:
        parts = wire.split_request(body)
        size = len(parts.head) + len(parts.tensors)
        if inline and size > types.MAX_INLINE_PLAIN_BYTES:
            raise NeedsOffloadError
        translate = _cached_translate if parts.raw_contents and size <= _MAX_CACHED_BYTES else _translate
        name, version, text, typed = translate(parts.head, parts.tensors, tuple(map(len, parts.raw_contents)), inline)
        meta = meta._replace(model=name, version=version, json_length=str(len(text)))
        request = self._oip.decode(store, meta, b"".join([text, *typed, *parts.raw_contents]), inline)
        request.response_options.request_id = parts.id
        return request

    def encode(self, options: ResponseOptions, result: InferResult, inline: bool) -> EncodedResponse:
        response = message_class("ModelInferResponse")(
            model_name=options.model, model_version=str(options.version), id=options.request_id
        )
        contents = []
        for output, array in output_tensors(options, result, inline):
            response.outputs.add(name=output.name, datatype=DATATYPES[name_of(array.dtype)], shape=array.shape)
            contents += wire.field(_RAW_OUTPUT_CONTENTS, [write_binary(array)])
        return EncodedResponse([response.SerializeToString(), *contents])


def _translate(
    head: bytes, tensors: bytes, raw_sizes: tuple[int, ...], inline: bool
) -> tuple[str, str | None, bytes, list[Any]]:
    """The model's name and version, the request as `/v2`'s JSON, and any typed contents in the binary form."""
    name, version, parameters = wire.read_head(head)
    message = parse("ModelInferRequest", tensors)
    if inline and len(message.inputs) + len(message.outputs) > _MAX_INLINE_TENSORS:
        raise NeedsOffloadError
    if raw_sizes and (len(raw_sizes) != len(message.inputs) or any(e.contents.ListFields() for e in message.inputs)):
        raise bad_request(
            "With raw_input_contents, there must be one for each input, and no input may have 'contents'. "
            f"The request has {len(raw_sizes)} for its {len(message.inputs)} inputs."
        )
    typed = [] if raw_sizes else [*map(_typed_contents, message.inputs)]
    inputs = [
        {
            "name": each.name,
            "datatype": each.datatype,
            "shape": each.shape[: MAX_RANK + 1],  # enough to be refused
            "parameters": wire.parameters_of(each) | {"binary_data_size": size},
        }
        for each, size in zip(message.inputs, raw_sizes or map(len, typed), strict=True)
    ]
    outputs = [{"name": e.name, "parameters": wire.parameters_of(e) | {"binary_data": True}} for e in message.outputs]
    request = {"inputs": inputs, "outputs": outputs, "parameters": parameters | {"binary_data_output": True}}
    return name, version, orjson.dumps(request, option=orjson.OPT_SORT_KEYS), typed  # a map's order varies


_cached_translate = lru_cache(maxsize=1024)(_translate)


def _typed_contents(tensor: Any) -> Any:
    given = {field.name: values for field, values in tensor.contents.ListFields()}
    if not given:
        return b""
    dtype, field, wide = _CONTENTS.get(tensor.datatype, ("", "raw_input_contents", None))
    if given.keys() != {field}:
        raise invalid_input(
            f"Input {excerpt(tensor.name)} has datatype {excerpt(tensor.datatype)}, whose values go in {field}, "
            f"but it has {' and '.join(given)}."
        )
    if len(tensor.shape) <= MAX_RANK and len(given[field]) != math.prod(tensor.shape):
        raise invalid_input(
            f"Input {excerpt(tensor.name)} has shape {show_shape(tensor.shape[:])}, "
            f"but {len(given[field])} values in {field}."
        )
    if dtype == "string":
        return b"".join([len(item).to_bytes(4, "little") + item for item in given[field]])
    return write_binary(convert(tensor.name, np.array(given[field], wide), dtype))
