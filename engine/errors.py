"""The error codes, the exceptions that carry them, and helpers for wording their messages."""

from __future__ import annotations

import re
from enum import StrEnum
from typing import Any


class Code(StrEnum):
    """Stable error codes. docs/errors.md explains each."""

    BAD_REQUEST = "bad_request"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    MODEL_NOT_FOUND = "model_not_found"
    JOB_NOT_FOUND = "job_not_found"
    VERSION_CONFLICT = "version_conflict"
    SEQUENCE_LOST = "sequence_lost"
    TOO_LARGE = "too_large"
    NOT_A_MODEL = "not_a_model"
    INVALID_MODEL = "invalid_model"
    INPUTS_REQUIRED = "inputs_required"
    INVALID_INPUT = "invalid_input"
    SHAPE_NOT_DYNAMIC = "shape_not_dynamic"
    VERIFICATION_FAILED = "verification_failed"
    MODEL_FAILED = "model_failed"
    MODEL_QUARANTINED = "model_quarantined"
    MODEL_WITHDRAWN = "model_withdrawn"
    MODEL_DAMAGED = "model_damaged"
    LIMIT_EXCEEDED = "limit_exceeded"
    UNSUPPORTED_OP = "unsupported_op"
    INTERNAL_ERROR = "internal_error"
    STORE_FULL = "store_full"
    OVERLOADED = "overloaded"
    WORKER_CRASHED = "worker_crashed"
    DEVICE_UNAVAILABLE = "device_unavailable"
    TIMEOUT = "timeout"


class GraphferryError(Exception):
    """A failure with a stable code, and a detail that names the cause and the remedy."""

    def __init__(self, code: Code, detail: str, **extra: Any) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.extra = extra

    def to_json(self) -> dict[str, Any]:
        return {"code": self.code.value, "detail": self.detail, **self.extra}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> GraphferryError:
        rest = dict(fields)
        return cls(Code(rest.pop("code")), rest.pop("detail"), **rest)


class OutOfMemoryError(GraphferryError):
    """The run may succeed with fewer models loaded, or with fewer rows."""

    def __init__(self, detail: str) -> None:
        super().__init__(Code.LIMIT_EXCEEDED, detail)


class DeviceLostError(GraphferryError):
    """After a device assert or an illegal access, only a new process can use the GPU."""

    def __init__(self, detail: str) -> None:
        super().__init__(Code.MODEL_FAILED, detail)


def disk_full() -> GraphferryError:
    return GraphferryError(Code.STORE_FULL, "The store's disk is full. Delete models or free space, then retry.")


_NATIVE_LOCATION = re.compile(r"\S*/\S+\.(?:cc|cpp|cu|h):\d+ (?:[^()\n]*\([^\n]*?\)(?: const)?(?: \[with .*?\])? )?")
_STATUS_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_FOLDERS = re.compile(r"(?<![\w.'/:)\]])/(?:[\w.+@~-]+/){2,}")


def summarise(error: BaseException, limit: int = 600) -> str:
    """A library's message on one line, without tracebacks or the paths of this machine."""
    text = str(error).strip()
    if "Traceback of TorchScript" in text:
        text = re.split(r"\n(?=[\w.]*(?:Error|Exception): )", text)[-1].removeprefix("RuntimeError: ")
    text = re.split(r"\n(?:Exception raised from|Serialized +File|  File \")", text)[0]
    text = _FOLDERS.sub("", _NATIVE_LOCATION.sub("", _STATUS_PREFIX.sub("", text)))
    text = " ".join(text.split()).rstrip(".") or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."


def excerpt(value: object, limit: int = 60) -> str:
    """Something a user sent, short enough to quote in a message."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."
