"""Refuses JSON that is nested too deeply, before a parser builds it."""

from __future__ import annotations

import re

import numpy as np

from app.errors import bad_request
from engine.tensors.json_in import decode_text

_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_STEPS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")
"""As int8, an opening bracket is 1, a closing one -1, and a quote 0."""
_OTHERS = bytes(set(range(256)) - set(b'[{]}"'))
_CHUNK_SIZE = 1 << 20


def check_depth(text: bytes, what: str, max_depth: int) -> None:
    if text.count(b"[") + text.count(b"{") <= max_depth:
        return
    try:  # in UTF-16 and UTF-32, a byte of any character may look like a quote or a bracket
        text = decode_text(text).encode(errors="replace")
    except UnicodeDecodeError:
        return  # the parser refuses it before it builds anything
    marks = np.frombuffer((_ESCAPE.sub(b"", text) if b"\\" in text else text).translate(_STEPS, _OTHERS), np.int8)
    depth, quotes = 0, 0
    for start in range(0, len(marks), _CHUNK_SIZE):
        steps = marks[start : start + _CHUNK_SIZE]
        quoted = quotes + np.cumsum(steps == 0)
        depths = depth + np.cumsum(np.where(quoted & 1, 0, steps), dtype=np.int64)
        if depths.max() > max_depth:
            raise bad_request(
                f"{what} is nested too deeply, past {max_depth} levels. Flatten it, or raise --max-json-depth."
            )
        depth, quotes = depths[-1], quoted[-1]
