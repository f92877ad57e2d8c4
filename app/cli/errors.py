"""Exit codes, and the error that ends a command."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import graphferry
from engine.errors import GraphferryError


class Exit(IntEnum):
    OK = 0
    MODEL = 1
    USAGE = 2
    SERVER = 3
    KEY = 4
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class CommandError(Exception):
    """`problem` is what --json prints: the server's own, or one with its `code` and `detail`."""

    def __init__(self, exit_code: Exit, code: str, detail: str, /, **extra: Any) -> None:
        super().__init__(detail)
        self.exit_code, self.code, self.detail = exit_code, code, detail
        self.problem = {**extra, "code": code, "detail": detail}


def usage(detail: str) -> CommandError:
    return CommandError(Exit.USAGE, "bad_request", detail)


FAILURES = (CommandError, GraphferryError, OSError)


def as_failure(error: CommandError | GraphferryError | OSError, exit_code: Exit = Exit.MODEL) -> CommandError:
    """`exit_code` applies to an error of the engine."""
    if isinstance(error, CommandError):
        return error
    if isinstance(error, GraphferryError):
        return CommandError(exit_code, error.code, error.detail)
    return usage(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")


@contextmanager
def as_command_errors() -> Iterator[None]:
    """Gives the Python API's errors their exit codes."""
    try:
        yield
    except graphferry.GraphferryError as error:
        status = error.status or (500 if isinstance(error, graphferry.ServerError) else 400)
        exit_code = Exit.SERVER if status >= 500 else {401: Exit.KEY, 403: Exit.KEY, 422: Exit.MODEL}.get(status)
        raise CommandError(exit_code or Exit.USAGE, error.code, error.detail, **error.problem) from None
