"""Errors as HTTP responses: `application/problem+json` (RFC 9457), or under `/v1` and `/v2` the protocol's own."""

from __future__ import annotations

from http import HTTPStatus

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from app.errors import RETRYABLE, bad_request, to_api_error
from engine.errors import Code, GraphferryError

MEDIA_TYPE = "application/problem+json"
JSON_HEADER = b"content-type: application/json\r\n"
_PROBLEM_HEADER = b"content-type: %b\r\n" % MEDIA_TYPE.encode()
_STATUSES = {
    Code.BAD_REQUEST: 400,
    Code.UNAUTHORIZED: 401,
    Code.FORBIDDEN: 403,
    Code.MODEL_NOT_FOUND: 404,
    Code.JOB_NOT_FOUND: 404,
    Code.VERSION_CONFLICT: 409,
    Code.SEQUENCE_LOST: 409,
    Code.TOO_LARGE: 413,
    Code.INTERNAL_ERROR: 500,
    **dict.fromkeys(RETRYABLE, 503),
    Code.TIMEOUT: 504,
    Code.STORE_FULL: 507,
}
_STATUS_HEADERS = {401: b"www-authenticate: Bearer\r\n", 503: b"retry-after: 1\r\n"}


def status_of(code: Code) -> int:
    return _STATUSES.get(code, 422)


def is_v1(path: str) -> bool:
    return path.split("/")[1:2] == ["v1"]


def is_v2(path: str) -> bool:
    return path.split("/")[1:2] == ["v2"]


def header_pairs(lines: bytes) -> list[tuple[bytes, bytes]]:
    """Header lines as the (name, value) pairs that ASGI takes."""
    return [(name, value) for line in lines.splitlines() for name, _, value in [line.partition(b": ")]]


def encode_error(error: GraphferryError, path: str, status: int | None = None) -> tuple[int, bytes, list[bytes]]:
    """The status, header lines and body for a request to `path`. `status` overrides the error code's own."""
    status, fields = int(status or status_of(error.code)), error.to_json()
    headers = _STATUS_HEADERS.get(status, b"")
    # The detail may quote a lone surrogate from the request, which JSON cannot encode.
    fields["detail"] = fields["detail"].encode(errors="replace").decode()
    if is_v1(path) or is_v2(path):  # their clients expect 400 for any bad request
        kind = "server_error" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
        openai = {"message": fields["detail"], "type": kind, "param": None, "code": fields["code"]}
        body = orjson.dumps({"error": openai} if is_v1(path) else {"error": fields["detail"], "code": fields["code"]})
        return 400 if status == HTTPStatus.UNPROCESSABLE_ENTITY else status, headers + JSON_HEADER, [body]
    body = orjson.dumps({"status": status, "title": HTTPStatus(status).phrase, **fields})
    return status, headers + _PROBLEM_HEADER, [body]


def problem(error: Exception, path: str = "") -> Response:
    """Any exception as a Starlette response."""
    status, extra_headers = None, None
    if isinstance(error, HTTPException):
        status, extra_headers = error.status_code, error.headers
        error = bad_request(f"{error.detail}. /docs lists the routes and their methods.")
    elif isinstance(error, ClientDisconnect):
        error = bad_request("The request ended before its body did.")
    status, headers, (body,) = encode_error(to_api_error(error), path, status)
    response = Response(body, status, extra_headers)
    response.raw_headers += header_pairs(headers)
    return response
