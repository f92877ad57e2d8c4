"""The exceptions. Each has one of the API's codes, which docs/errors.md explains."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class GraphferryError(Exception):
    """`detail` names the cause and the remedy. `problem` has it, the `code`, and whatever else the server said."""

    def __init__(self, code: str, detail: str, /, **extra: Any) -> None:
        super().__init__(code, detail)
        self.code, self.detail = code, detail
        self.problem: dict[str, Any] = {**extra, "code": code, "detail": detail}

    @property
    def status(self) -> int | None:
        """The HTTP status, or None if the error did not come from a server."""
        return self.problem.get("status")

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class RequestError(GraphferryError):
    """The call is at fault."""


class InvalidInputError(RequestError):
    """The inputs, an example or the signature do not fit the model, or are missing."""


class NotFoundError(RequestError):
    """There is no such model or job."""


class AuthError(RequestError):
    """The API key is missing or wrong, or does not allow this."""


class ModelError(GraphferryError):
    """The model cannot be converted or run."""


class UnsupportedOpError(ModelError):
    """The model uses something that does not convert."""

    @property
    def unsupported(self) -> list[dict[str, Any]]:
        return list(self.problem.get("unsupported", ()))


class VerificationError(ModelError):
    """The conversion would answer differently from the original."""

    @property
    def mismatch(self) -> dict[str, Any] | None:
        return self.problem.get("mismatch")


class ServerError(GraphferryError):
    """Neither the call nor the model is at fault."""


class SequenceLostError(ServerError):
    """The server no longer has a sequence's state. Begin it again."""


class UnavailableError(ServerError):
    """The same call may succeed later."""


class UnreachableError(UnavailableError):
    """No graphferry server answered."""


_CODES: dict[type[GraphferryError], tuple[str, ...]] = {
    RequestError: ("bad_request", "too_large", "version_conflict"),
    InvalidInputError: ("invalid_input", "inputs_required"),
    NotFoundError: ("model_not_found", "job_not_found"),
    AuthError: ("unauthorized", "forbidden"),
    ModelError: (
        "not_a_model", "invalid_model", "shape_not_dynamic", "limit_exceeded",
        "model_failed", "model_quarantined", "model_withdrawn", "model_damaged",
    ),
    UnsupportedOpError: ("unsupported_op",),
    VerificationError: ("verification_failed",),
    ServerError: ("internal_error", "store_full"),
    SequenceLostError: ("sequence_lost",),
    UnavailableError: ("overloaded", "worker_crashed", "device_unavailable", "timeout"),
}  # fmt: skip


def from_problem(problem: Mapping[str, Any]) -> GraphferryError:
    """A code that this version does not know gives the base class."""
    kind = next((kind for kind, codes in _CODES.items() if problem["code"] in codes), GraphferryError)
    return kind(str(problem["code"]), str(problem["detail"]), **problem)


def bad_request(detail: str) -> RequestError:
    return RequestError("bad_request", detail)


def invalid_input(detail: str) -> InvalidInputError:
    return InvalidInputError("invalid_input", detail)
