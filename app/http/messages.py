"""Translates between HTTP and the data plane, for the fast path and for ASGI alike."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any
from urllib.parse import unquote

from app.dataplane.types import Reply, RequestMeta
from app.http.errors import JSON_HEADER, encode_error
from app.telemetry.access_log import RequestContext
from engine.errors import GraphferryError

HEADERS = (b"content-type", b"content-encoding", b"accept-encoding", b"inference-header-content-length")
"""Every header that `inference_meta` reads."""
_CODINGS = ("gzip", "deflate")
_JSON_CODECS = {"/infer": "json", "/v1/embeddings": "embeddings"}
_V2_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_BINARY_HEADERS = b"content-type: application/octet-stream\r\ninference-header-content-length: %d\r\n"
_COMMON = b"x-content-type-options: nosniff\r\nx-request-id: %b\r\nserver-timing: "
_COMMON_WITHOUT_RUN = _COMMON + b"total;dur=%.3f\r\n"
_COMMON_WITH_RUN = _COMMON + b"queue;dur=%.3f, run;dur=%.3f, total;dur=%.3f\r\n"


def inference_meta(raw_path: bytes, headers: Mapping[bytes, bytes]) -> RequestMeta | None:
    """Describes a POST, or gives None if it is multipart or not an inference. Header names are in lower case."""
    path = unquote(raw_path.decode("latin-1"))
    if match := _V2_PATH.fullmatch(path):
        return oip_meta(match[1], match[2], headers)
    if path not in _JSON_CODECS or (_header(headers, b"content-type") or "").startswith("multipart/"):
        return None
    coding = _header(headers, b"content-encoding")
    return RequestMeta(_JSON_CODECS[path], coding=coding if coding in _CODINGS else None)


def oip_meta(name: str, version: str | None, headers: Mapping[bytes, bytes]) -> RequestMeta:
    _, coding, accepted, json_length = (_header(headers, each) for each in HEADERS)
    # Compressing tensors usually takes longer than sending them, and most clients list several codings by default.
    # So a response is compressed only for a client that asks for exactly one.
    response_coding = accepted if accepted in _CODINGS else None
    return RequestMeta("oip", name, version, json_length, None if coding == "identity" else coding, response_coding)


def _header(headers: Mapping[bytes, bytes], name: bytes) -> str | None:
    return headers.get(name, b"").decode("latin-1").strip().lower() or None


def route_of(meta: RequestMeta) -> str:
    """The path pattern under which the request is counted."""
    if meta.codec != "oip":
        return "/v1/embeddings" if meta.codec == "embeddings" else "/infer"
    return "/v2/models/{name}/versions/{version}/infer" if meta.version else "/v2/models/{name}/infer"


def to_http(reply: Reply, path: str, status: int | None = None) -> tuple[int, bytes, Sequence[Any]]:
    """The status, the header lines that describe the body, and the body's buffers."""
    if isinstance(reply, GraphferryError):
        return encode_error(reply, path, status)
    headers = JSON_HEADER if reply.json_length is None else _BINARY_HEADERS % reply.json_length
    if reply.coding:
        headers += b"content-encoding: %b\r\n" % reply.coding.encode()
    return 200, headers, reply.parts


def common_headers(context: RequestContext) -> bytes:
    """The header lines that every response carries, with its request id and timing."""
    total_ms = (monotonic() - context.began) * 1e3
    if timing := context.timing:
        return _COMMON_WITH_RUN % (context.request_id, timing[0] * 1e3, timing[1] * 1e3, total_ms)
    return _COMMON_WITHOUT_RUN % (context.request_id, total_ms)
