"""Reads and writes the top-level fields of inference messages, in protobuf's wire format.

Protobuf would copy each tensor twice, and a parsed message can be far larger than its bytes. So tensors bypass it, and
the size of the rest is known before it is parsed. See https://protobuf.dev/programming-guides/encoding/.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from app.dataplane.codecs.oip_grpc.messages import malformed, parse
from app.errors import bad_request, too_large

_VARINT, _LENGTH_DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_MODEL_NAME, _MODEL_VERSION, _ID, _PARAMETERS, _INPUTS, _OUTPUTS, _RAW_INPUT_CONTENTS = range(1, 8)
_MAX_FIELD_NUMBER, _MAX_FIELDS, _MAX_HEAD_MB = 2**29 - 1, 1 << 14, 1


@dataclass(slots=True)
class RequestParts:
    """A `ModelInferRequest`, unparsed. `head` and `tensors` are themselves such messages, with some of its fields."""

    head: bytes
    """The model and the parameters."""
    id: str
    tensors: bytes
    """The inputs and the outputs."""
    raw_contents: list[memoryview]


def split_request(body: bytes) -> RequestParts:
    view, end = memoryview(body), 0
    head, tensors, raw_contents, request_id = [], [], [], ""
    try:
        for _ in range(_MAX_FIELDS):
            if end >= len(body):
                break
            start = end
            tag, value = _read_varint(body, start)
            number, kind = tag >> 3, tag & 7
            if not 0 < number <= _MAX_FIELD_NUMBER:
                raise ValueError
            if kind != _LENGTH_DELIMITED:  # a field that this version of the protocol lacks
                end = _read_varint(body, value)[1] if kind == _VARINT else value + _FIXED_SIZES[kind]
                continue
            size, value = _read_varint(body, value)
            end = value + size
            if number == _RAW_INPUT_CONTENTS:
                raw_contents.append(view[value:end])
            elif number in (_INPUTS, _OUTPUTS):
                tensors.append(view[start:end])
            elif number == _ID:
                request_id = str(view[value:end], "utf-8")
            elif number in (_MODEL_NAME, _MODEL_VERSION, _PARAMETERS):
                head.append(view[start:end])
    except (LookupError, ValueError):
        raise malformed("ModelInferRequest") from None
    if end > len(body):
        raise malformed("ModelInferRequest")
    if end < len(body):
        raise bad_request(f"The request has more than {_MAX_FIELDS} inputs, outputs, contents and parameters.")
    parts = RequestParts(b"".join(head), request_id, b"".join(tensors), raw_contents)
    if len(parts.head) + len(request_id) > _MAX_HEAD_MB << 20:
        raise too_large("The request's id, with its parameters,", _MAX_HEAD_MB, None)
    return parts


def read_head(head: bytes) -> tuple[str, str | None, dict[str, Any]]:
    """The model's name, its version, and the request's parameters."""
    message = parse("ModelInferRequest", head)
    return message.model_name, message.model_version or None, parameters_of(message)


def parameters_of(message: Any) -> dict[str, Any]:
    choices = ((name, value, value.WhichOneof("parameter_choice")) for name, value in message.parameters.items())
    return {name: getattr(value, choice) for name, value, choice in choices if choice}


def field(number: int, parts: Sequence[Any]) -> list[Any]:
    """The buffers of a field whose value is `parts`, joined. `number` must be below 16."""
    size, prefix = sum(map(len, parts)), bytearray([number << 3 | _LENGTH_DELIMITED])
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return [prefix, *parts]


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    """The value, and where it ends."""
    if (value := data[start]) < 0x80:
        return value, start + 1
    value = 0
    for position in range(10):
        byte = data[start + position]
        value |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return value, start + position + 1
    raise ValueError
