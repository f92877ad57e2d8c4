"""Errors as `application/problem+json` (RFC 9457)."""

from __future__ import annotations

import errno
import logging
import sqlite3
from http import HTTPStatus

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from app.dataplane.types import EncodedResponse
from engine.errors import Code, GraphferryError, disk_full

MEDIA_TYPE = "application/problem+json"
_STATUSES = {
    Code.BAD_REQUEST: 400,
    Code.UNAUTHORIZED: 401,
    Code.FORBIDDEN: 403,
    Code.MODEL_NOT_FOUND: 404,
    Code.JOB_NOT_FOUND: 404,
    Code.VERSION_CONFLICT: 409,
    Code.TOO_LARGE: 413,
    Code.INTERNAL_ERROR: 500,
    Code.OVERLOADED: 503,
    Code.WORKER_CRASHED: 503,
    Code.DEVICE_UNAVAILABLE: 503,
    Code.TIMEOUT: 504,
    Code.STORE_FULL: 507,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def status_of(code: Code) -> int:
    return _STATUSES.get(code, 422)


def bad_request(detail: str) -> GraphferryError:
    return GraphferryError(Code.BAD_REQUEST, detail)


def too_large(what: str, limit_mb: int, flag: str | None) -> GraphferryError:
    remedy = f"Send less, or raise {flag}" if flag else "Send less"
    return GraphferryError(Code.TOO_LARGE, f"{what} is larger than {limit_mb} MiB. {remedy}.")


def is_v2(path: str) -> bool:
    return path.split("/")[1:2] == ["v2"]


def problem(error: Exception, *, v2: bool = False, status: int | None = None) -> Response:
    """The Open Inference Protocol has a body of its own, and its clients expect 400 for any bad request."""
    if isinstance(error, HTTPException):
        detail = f"{error.detail}. /docs lists the routes and their methods."
        status, fields, headers = error.status_code, bad_request(detail).to_json(), dict(error.headers or {})
    else:
        ours = to_api_error(error)
        status, fields = int(status or status_of(ours.code)), ours.to_json()
        headers = _HEADERS.get(status, {})
    # A lone surrogate that a user sent is the one thing that JSON cannot carry back.
    fields["detail"] = fields["detail"].encode(errors="replace").decode()
    if v2:
        body = orjson.dumps({"error": fields["detail"], "code": fields["code"]})
        return Response(body, 400 if status == HTTPStatus.UNPROCESSABLE_ENTITY else status, headers, "application/json")
    body = orjson.dumps({"status": status, "title": HTTPStatus(status).phrase, **fields})
    return Response(body, status, headers, MEDIA_TYPE)


def refusal(error: Exception, *, v2: bool, status: int | None = None) -> EncodedResponse:
    """The same, for sending without ASGI."""
    response = problem(error, v2=v2, status=status)
    fields = b"".join(b"%b: %b\r\n" % field for field in response.raw_headers if field[0] != b"content-length")
    return EncodedResponse(response.status_code, fields, [response.body])


def to_api_error(error: Exception) -> GraphferryError:
    if isinstance(error, GraphferryError):
        return error
    if isinstance(error, ClientDisconnect):
        return bad_request("The request ended before its body did.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full()
    if isinstance(error, sqlite3.Error) and error.sqlite_errorcode == sqlite3.SQLITE_FULL:
        return disk_full()
    logging.getLogger("graphferry").error("A request failed", exc_info=error)
    return GraphferryError(Code.INTERNAL_ERROR, "The server failed; its log has the cause. Please report it.")
