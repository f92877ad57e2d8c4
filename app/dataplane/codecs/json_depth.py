"""Refuses JSON that is nested too deeply, before a parser builds it."""

from __future__ import annotations

import json
import re

import numpy as np

from app.http.errors import bad_request

_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_STEPS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")
_OTHERS = bytes(set(range(256)) - set(b'[{]}"'))
_PIECE = 1 << 20


def check_depth(text: bytes, what: str, most: int) -> None:
    if text.count(b"[") + text.count(b"{") <= most:
        return
    if not (encoding := json.detect_encoding(text)).startswith("utf-8"):
        try:  # in UTF-16 and UTF-32, a byte of any character may look like a quote or a bracket
            text = text.decode(encoding, "surrogatepass").encode(errors="replace")
        except UnicodeDecodeError:
            return  # the parser refuses it before it builds anything
    marks = np.frombuffer((_ESCAPE.sub(b"", text) if b"\\" in text else text).translate(_STEPS, _OTHERS), np.int8)
    depth, quotes = 0, 0
    for start in range(0, len(marks), _PIECE):
        steps = marks[start : start + _PIECE]
        quoted = quotes + np.cumsum(steps == 0)
        depths = depth + np.cumsum(np.where(quoted & 1, 0, steps), dtype=np.int64)
        if depths.max() > most:
            raise bad_request(
                f"{what} is nested too deeply, past {most} levels. Flatten it, or raise --max-json-depth."
            )
        depth, quotes = depths[-1], quoted[-1]
