"""Errors that every protocol shares. Each transport chooses its own status and body for them."""

from __future__ import annotations

import errno
import logging
import sqlite3

from engine.errors import Code, GraphferryError, disk_full

RETRYABLE = frozenset((Code.OVERLOADED, Code.WORKER_CRASHED, Code.DEVICE_UNAVAILABLE))
"""The codes of requests that may succeed if they are sent again shortly."""


def bad_request(detail: str) -> GraphferryError:
    return GraphferryError(Code.BAD_REQUEST, detail)


def too_large(what: str, limit_mb: int, flag: str | None) -> GraphferryError:
    remedy = f"Send less, or raise {flag}" if flag else "Send less"
    return GraphferryError(Code.TOO_LARGE, f"{what} is larger than {limit_mb} MiB. {remedy}.")


def shutting_down() -> GraphferryError:
    return GraphferryError(Code.DEVICE_UNAVAILABLE, "The server is shutting down.")


def to_api_error(error: Exception) -> GraphferryError:
    """The error to show the client. An unexpected exception is logged, and its text is not shown."""
    if isinstance(error, GraphferryError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full()
    if isinstance(error, sqlite3.Error) and error.sqlite_errorcode == sqlite3.SQLITE_FULL:
        return disk_full()
    logging.getLogger("graphferry").error("A request failed", exc_info=error)
    return GraphferryError(Code.INTERNAL_ERROR, "The server failed; its log has the cause. Please report it.")
