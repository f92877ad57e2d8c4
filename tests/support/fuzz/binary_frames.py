"""Tensors in binary: messages between processes, frames, /v2's binary data, and NumPy files.

The first byte chooses which, and the second the model or how the stream is cut.
"""

from __future__ import annotations

import io
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from app.dataplane.codecs.oip_tensors import DATATYPES, write_binary
from app.dataplane.types import RequestMeta
from engine.process import ipc
from engine.tensors.frames import to_buffers, unpack
from engine.tensors.ports import Datum
from tests.support.fuzz.decoding import comparable, decoded, number_of, specs_of

_MAX_MESSAGE_BYTES = 1 << 18


def _messages(choice: int, stream: bytes) -> None:
    """A worker may have been taken over by its model. Its bytes must decode alike however they are split."""

    def read(piece: int) -> list[Any] | None:
        decoder, starts = ipc.FrameDecoder(_MAX_MESSAGE_BYTES), range(0, len(stream), piece)
        with suppress(ValueError):
            return [
                replace(each, payload=bytes(each.payload))
                for n in starts
                for each in decoder.feed(stream[n : n + piece])
            ]
        return None

    whole, cut = read(len(stream) + 1), read(choice + 1)
    assert whole == cut or cut is None  # a message past the limit is refused only while it is incomplete
    for message in whole or ():
        _check_values(message.values)


def _frame(_: int, frame: bytes) -> None:
    _check_values(lambda: unpack(frame))


def _check_values(read: Callable[[], tuple[dict[str, Datum], Any]]) -> None:
    try:
        values, _ = read()
    except ValueError:
        return
    (message,) = ipc.FrameDecoder().feed(b"".join(ipc.tensors(ipc.RESULT, 0, b"", values)))
    assert comparable(message.values()[0]) == comparable(values)


def _v2(choice: int, data: bytes) -> None:
    """The JSON ends at a line break, which stands in for the header. A tensor must keep the bytes that were sent."""
    text, _, blocks = data.partition(b"\n")
    inputs: Any = decoded(specs_of(choice), RequestMeta("oip", "m", json_length=str(len(text))), text + blocks)
    if inputs and blocks and len(inputs) == 1:
        assert bytes(write_binary(inputs["x"])) == blocks


def _numpy_file(choice: int, content: bytes) -> None:
    comparable(decoded(specs_of(choice), RequestMeta("form", "m"), content))


_PARSERS = (_messages, _frame, _v2, _numpy_file)


def check(data: bytes) -> None:
    _PARSERS[sum(data[:1]) % len(_PARSERS)](sum(data[1:2]), data[2:])


def _seeds() -> list[bytes]:
    arrays = {dtype: np.array([[1, 0]], dtype) for dtype in ("float32", "int64", "bool")}
    arrays["string"] = np.array([["é", ""]], object)
    others: dict[str, Datum] = {"s": [np.ones(1)], "m": {7: np.array(0.5)}, "o": None}
    seeds = []
    for values in ({"x": arrays["int64"]}, others, {**arrays}):
        seeds += [
            b"\0\7" + b"".join(ipc.tensors(ipc.RESULT, 1, b"l", values, "n")),
            b"".join([b"\1\0", *to_buffers(values)]),
        ]
    for dtype, array in arrays.items():
        block = write_binary(array)
        entry = {"name": "x", "datatype": DATATYPES[dtype], "shape": [1, 2]}
        text = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": len(block)}}]})
        seeds.append(b"\2%b%b\n%b" % (number_of(dtype), text.encode(), block))
        for save in (np.save, np.savez, np.savez_compressed):
            save(file := io.BytesIO(), array.astype(str) if dtype == "string" else array)
            seeds.append(b"\3" + number_of(dtype) + file.getvalue())
    return seeds


SEEDS = _seeds()
