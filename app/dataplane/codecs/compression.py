"""gzip and deflate. zlib releases the GIL, so these can run in a thread."""

from __future__ import annotations

import zlib

from app.dataplane.types import EncodedResponse
from app.errors import bad_request, too_large
from engine.errors import excerpt

_WINDOWS = {"gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}


def decompress(body: bytes, coding: str, limit_mb: int) -> bytes:
    if coding not in _WINDOWS:
        raise bad_request(f"Content-Encoding must be gzip or deflate, not {excerpt(coding)}.")
    stream = zlib.decompressobj(_WINDOWS[coding])
    try:
        expanded = stream.decompress(body, (limit_mb << 20) + 1)
    except zlib.error as error:
        raise bad_request(f"The body is not {coding}, as its Content-Encoding says: {error}.") from None
    if len(expanded) > limit_mb << 20:
        raise too_large("The expanded request body", limit_mb, "--max-body-mb")
    if not stream.eof or stream.unused_data:
        raise bad_request(f"The body is not one whole {coding} stream. Compress it and send it again.")
    return expanded


def compress(response: EncodedResponse, coding: str) -> EncodedResponse:
    stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_WINDOWS[coding])
    return EncodedResponse([*map(stream.compress, response.parts), stream.flush()], response.json_length, coding)
