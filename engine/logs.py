"""The log of every process: a line for each event, as JSON or, at a terminal, as text."""

from __future__ import annotations

import json
import logging
import os
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)
"""The id of the request that the current task is serving."""


class LineFormatter(logging.Formatter):
    """Adds the fields given as `extra={"fields": ...}`. Text is escaped, so that a user cannot forge a log line."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, Any] = {"request_id": REQUEST_ID.get(), **getattr(record, "fields", {})}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        fields = {name: value for name, value in fields.items() if value is not None}
        if self._as_json:
            line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage(), **fields}
            return json.dumps(line, default=str)
        pairs = (f"{name}={json.dumps(value, default=str)}" for name, value in fields.items())
        return " ".join([time, record.levelname, printable(record.getMessage()), *pairs])


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def start_logging(handler: logging.Handler | None = None) -> None:
    handler = handler or logging.StreamHandler()
    handler.setFormatter(LineFormatter(as_json=not os.isatty(2)))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("graphferry").setLevel(logging.INFO)
    logging.captureWarnings(True)
