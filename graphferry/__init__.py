"""Converts PyTorch models to verified ONNX, and calls a graphferry server. docs/python.md is the manual.

It runs in the user's program, which may have an `app` or `engine` of its own, so it never imports ours.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from graphferry.errors import (
    AuthError,
    GraphferryError,
    InvalidInputError,
    ModelError,
    NotFoundError,
    RequestError,
    SequenceLostError,
    ServerError,
    UnavailableError,
    UnreachableError,
    UnsupportedOpError,
    VerificationError,
)

__all__ = [
    "AsyncClient", "AsyncSequence", "AuthError", "Client", "ConvertedModel", "GraphferryError", "InvalidInputError",
    "Model", "ModelError", "NotFoundError", "RequestError", "Result", "Sequence", "SequenceLostError", "ServerError",
    "UnavailableError", "UnreachableError", "UnsupportedOpError", "VerificationError", "convert",
]  # fmt: skip

if TYPE_CHECKING:
    from graphferry._client import AsyncClient, Client
    from graphferry._local import ConvertedModel, convert
    from graphferry._sequences import AsyncSequence, Sequence
    from graphferry._types import Model, Result
else:
    _MODULES = {
        "AsyncClient": "_client", "Client": "_client", "ConvertedModel": "_local", "convert": "_local",
        "Model": "_types", "Result": "_types", "AsyncSequence": "_sequences", "Sequence": "_sequences",
    }  # fmt: skip

    def __getattr__(name: str) -> object:
        """Imports httpx and NumPy only when they are needed, which `graphferry --help` does not wait for."""
        if name not in _MODULES:
            raise AttributeError(f"module 'graphferry' has no attribute {name!r}")
        return getattr(import_module(f"graphferry.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
