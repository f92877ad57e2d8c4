"""Protobuf's wire format, for looking into a file of unknown type, and for processes that do not import onnx."""

from __future__ import annotations

from collections.abc import Iterator

_VARINT, _BYTES = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Each field's number and value, up to the first malformed one. Fixed-width fields are skipped."""
    position = 0
    while position < len(message):
        tag, position = _read_varint(message, position)
        if tag & 7 in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[tag & 7]
            continue
        if tag & 7 not in (_VARINT, _BYTES) or tag < 8:
            return
        value, position = _read_varint(message, position)
        if tag & 7 == _VARINT:
            yield tag >> 3, value
        else:
            yield tag >> 3, message[position : position + value]
            position += value


def parts(message: memoryview, *path: int) -> list[memoryview]:
    """The strings or messages that this path of field numbers leads to, as views of `message`."""
    if not path:
        return [message]
    inner = (value for number, value in fields(message) if number == path[0] and isinstance(value, memoryview))
    return [part for value in inner for part in parts(value, *path[1:])]


def field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    return _varint(number << 3 | _BYTES) + _varint(len(value)) + value


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    return 0, len(message)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
