"""Request templates, and how one is learnt without knowing what the protocol's fields mean."""

from __future__ import annotations

import random
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import orjson

from app.dataplane.sequences import SequenceStep
from app.dataplane.templates.responses import ResponseTemplate
from app.dataplane.types import Codec, InferRequest, RequestMeta, ResponseOptions
from engine.scheduler.types import BatchKey, batch_key_of
from engine.store.reader import StoreReader
from engine.tensors.dtypes import name_of
from engine.tensors.json_in import STRUCT_FORMATS
from engine.tensors.ports import Datum

_ROW = rb'(?<!"shape":\[)(?<!"shape": \[)(?<!"shape" : \[)\s*+[-\dtf][^\]]*+'
_SCALAR = rb'(?<!"timeout":)(?<!"id":)(?<!"start":)(?<!"end":)\s*+[-\dtf][-+.\w]*+\s*+(?=[,}])'
ROWS = {"json": re.compile(rb"[\[:]((?<=\[)%b|(?<=:)%b)" % (_ROW, _SCALAR)), "oip": re.compile(rb"\[(%b)" % _ROW)}
"""By codec: captures the items of each innermost list but a shape, and each scalar that may be an input."""
_ID_TEXT = re.compile(rb"[ !#-Z^-~]{1,256}")
"""Printable ASCII, without escapes or square brackets."""
_ID = re.compile(rb'"id"\s*+:\s*+"(%b)"' % _ID_TEXT.pattern)
_ID_NUMBER = re.compile(rb"[1-9][0-9]{0,18}")
_SEQUENCE_KEY = rb'(?:"sequence_id"|"sequence"\s*+:\s*+\{[^{}]*?"id")\s*+:\s*+'
_SEQUENCE_ID = re.compile(rb'%b(?:"(%b)"|(%b))' % (_SEQUENCE_KEY, _ID_TEXT.pattern, _ID_NUMBER.pattern))
_FORMATS = STRUCT_FORMATS | {"bool": "B"}
_MAX_NUMBERS, _MAX_ROWS = 2048, 48
"""The codec is quicker for more."""
_MAX_FIXED_BYTES = 4096
"""This bounds a template's memory."""
_END_OF_ROW, _END_OF_ID = ord("]"), ord('"')

_Hole = tuple[bytes, int, Callable[..., Any], bool]
"""A row, a scalar or an id: the text before it, the byte that ends it, what packs it, and whether it is numeric.

A sequence's id has `bytes.decode` or `int` in place of what packs it."""
_SEQUENCE_ID_FORMS: dict[Callable[..., Any], re.Pattern[bytes]] = {bytes.decode: _ID_TEXT, int: _ID_NUMBER}


def json_part(meta: RequestMeta, body: bytes) -> bytes:
    return body[: int(meta.json_length)] if meta.json_length else body


@dataclass(slots=True)
class RequestTemplate:
    meta: RequestMeta
    store_changes: int
    """It holds for as long as the store's counter has this value."""
    request: InferRequest
    """Without inputs."""
    batch_key: BatchKey
    options_with: Callable[..., ResponseOptions]
    holes: Sequence[_Hole]
    suffix: bytes
    """The JSON after the last hole."""
    binary_size: int
    body_size: int | None
    """Set if `meta` fixes it."""
    tensors: Sequence[tuple[str, tuple[int, ...], np.dtype[Any], int]]
    """Each input's name, shape, dtype and offset in the holes' packed values, followed by the body's binary data."""
    bool_bytes: Sequence[slice]
    response: ResponseTemplate | None = None
    awaits_result: bool = True
    """The first result decides `response`."""

    def read(self, body: bytes) -> tuple[dict[str, Datum], ResponseOptions] | None:
        """What the codec would decode, or None."""
        data = bytearray()  # NumPy wraps a writable buffer sooner than bytes
        end, options = 0, self.request.response_options
        try:
            for before, last_byte, pack, is_numeric in self.holes:
                if not body.startswith(before, end):
                    return None
                start = end + len(before)
                end = body.index(last_byte, start) + 1
                text = body[start:end]
                if last_byte != _END_OF_ROW:
                    if (step := options.sequence) and (form := _SEQUENCE_ID_FORMS.get(pack)):
                        if not form.fullmatch(text := text[:-1]):
                            return None
                        step = SequenceStep(step.model, pack(text), step.start, step.end, step.version)
                        options = self.options_with(request_id=options.request_id, sequence=step)
                        continue
                    if last_byte == _END_OF_ID:
                        if not _ID_TEXT.fullmatch(text, 0, end - start - 1):
                            return None
                        options = self.options_with(request_id=text[:-1].decode(), sequence=step)
                        continue
                    text = b"[%b]" % text[:-1]
                # struct refuses all that the codec does, except true and false, which contain u (117) and a (97).
                if is_numeric and (117 in text or 97 in text):
                    return None
                data += pack(*orjson.loads(text))
        except (ValueError, TypeError, OverflowError, struct.error):
            return None
        if self.body_size is None:
            if body[end:] != self.suffix:
                return None
        else:
            start = end + len(self.suffix)
            if not (len(body) == self.body_size == start + self.binary_size and body.startswith(self.suffix, end)):
                return None
            data += body[start:]
        for span in self.bool_bytes:
            if data[span].strip(b"\0\1"):
                return None
        inputs: dict[str, Datum] = {}
        for name, shape, dtype, offset in self.tensors:
            inputs[name] = np.ndarray(shape, dtype, data, offset)
        return inputs, options


class Prober:
    """Finds where a body's values go, by decoding it with zeros and ones in their place. Every dtype takes those."""

    def __init__(self, store: StoreReader, codec: Codec, meta: RequestMeta, body: bytes) -> None:
        self._store, self._codec, self._meta, self._text = store, codec, meta, json_part(meta, body)
        self._binary_size = len(body) - len(self._text)
        self._rows, self._id = list(ROWS[meta.codec].finditer(self._text)), _ID.search(self._text)
        found = _SEQUENCE_ID.search(self._text)
        self._sequence_id = found and (*found.span(found.lastindex or 0), bytes.decode if found[1] else int)
        if found and self._id and self._id.end() == found.end():
            self._id = None
        self._lengths = [row[1].count(b",") + 1 for row in self._rows]

    def template(self, request: InferRequest, store_changes: int) -> RequestTemplate:
        """Raises `ValueError`, or the codec's error, unless each hole sets a tensor's values or the id, and no more."""
        arrays: Any = request.inputs
        options = request.response_options
        is_numeric = all(type(array) is np.ndarray and not array.dtype.hasobject for array in arrays.values())
        has_other_id = (self._id and self._id[1].decode()) != options.request_id
        has_other_id |= bool(self._sequence_id) != bool(options.sequence)
        fixed_bytes = len(self._text) - sum(len(row[1]) for row in self._rows)
        is_large = len(self._rows) > _MAX_ROWS or sum(self._lengths) > _MAX_NUMBERS or fixed_bytes > _MAX_FIXED_BYTES
        if not is_numeric or has_other_id or is_large:
            raise ValueError
        owners = self._owners()
        holes, suffix = self._holes([name_of(arrays[name].dtype) for name in owners])
        offsets, size = {}, 0
        for name in dict.fromkeys([*owners, *arrays]):  # binary tensors follow, in the order of their decoding
            offsets[name], size = size, size + arrays[name].nbytes
        if size != self._binary_size + sum(arrays[name].nbytes for name in set(owners)):
            raise ValueError
        template = RequestTemplate(
            self._meta,
            store_changes,
            replace(request, inputs={}),
            batch_key_of(request.model.servable, arrays, request.outputs),
            partial(ResponseOptions, **{field.name: getattr(options, field.name) for field in fields(options)}),
            holes,
            suffix,
            self._binary_size,
            len(self._text) + self._binary_size if self._meta.json_length else None,
            [(name, array.shape, array.dtype, offsets[name]) for name, array in arrays.items()],
            [slice(offsets[name], offsets[name] + array.size) for name, array in arrays.items() if array.dtype == bool],
        )
        self._verify(template)
        return template

    def _owners(self) -> list[str]:
        """The input that each row belongs to. An input's rows follow each other, so only its first is tried."""
        owners: list[str] = []
        for row, length in enumerate(self._lengths):
            if row == len(owners):
                rows = [[int(other == row)] * count for other, count in enumerate(self._lengths)]
                arrays: Any = self._decode(self._with_rows(self._text, rows), bytes(self._binary_size)).inputs
                (name,) = [name for name, array in arrays.items() if any(array.tobytes())]
                owners += [name] * (arrays[name].size // length)
        return owners

    def _holes(self, dtypes: list[str]) -> tuple[list[_Hole], bytes]:
        """The holes for rows of these dtypes and for the id, and the text that follows them."""
        spans: list[tuple[int, int, Callable[..., Any], bool]] = []
        for row, length, dtype in zip(self._rows, self._lengths, dtypes, strict=True):
            if dtype not in _FORMATS:
                raise ValueError
            start = row.start(0 if row[0].startswith(b"[") else 1)
            spans.append((start, row.end(), struct.Struct(f"<{length}{_FORMATS[dtype]}").pack, dtype != "bool"))
        if self._id:
            spans.append((*self._id.span(1), bytes, False))
        if self._sequence_id:
            spans.append((*self._sequence_id, False))
        holes, position = [], 0
        for start, end, pack, is_numeric in sorted(spans, key=lambda span: span[0]):
            holes.append((self._text[position:start], self._text[end], pack, is_numeric))
            position = end + 1
        return holes, self._text[position:]

    def _verify(self, template: RequestTemplate) -> None:
        """Raises unless the template and the codec agree on a body with random values and other ids."""
        generator, text = random.Random(0), self._text
        ends = (self._id and self._id.end(1), self._sequence_id and self._sequence_id[1])
        for end in sorted(filter(None, ends), reverse=True):
            text = text[:end] + b"0" + text[end:]
        text = self._with_rows(text, [generator.choices((0, 1), k=length) for length in self._lengths])
        binary = (np.frombuffer(generator.randbytes(self._binary_size), np.uint8) & 1).tobytes()
        expected = self._decode(text, binary)
        read = replace(template, body_size=template.body_size and len(text + binary)).read(text + binary)
        if not read or replace(template.request, response_options=read[1]) != replace(expected, inputs={}):
            raise ValueError
        if _contents(read[0]) != _contents(expected.inputs):
            raise ValueError

    def _with_rows(self, text: bytes, rows: list[list[int]]) -> bytes:
        items = (orjson.dumps(row)[1:-1] for row in rows)
        return ROWS[self._meta.codec].sub(lambda found: found[0][:1] + next(items), text)

    def _decode(self, text: bytes, binary: bytes) -> InferRequest:
        meta = self._meta._replace(json_length=self._meta.json_length and str(len(text)))
        return self._codec.decode(self._store, meta, text + binary, False)


def _contents(arrays: Any) -> list[tuple[Any, ...]]:
    return [(name, array.shape, array.dtype, array.tobytes()) for name, array in arrays.items()]
