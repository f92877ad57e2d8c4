"""What the two inference protocols have in common."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

from engine.errors import excerpt
from engine.scheduler.types import InferResult
from engine.store.reader import StoredModel, StoreReader
from engine.tensors.ports import Datum, invalid_input

BULK_BYTES = 8192
"""Longer JSON is read straight into arrays."""
# What takes about 20 ms, which is as long as the event loop may be held:
MOST_BULK_BYTES = 4 << 20
MOST_PLAIN_BYTES = 1 << 18
MOST_WRITTEN_BYTES = 1 << 20

HEADERS = (b"content-type", b"content-encoding", b"accept-encoding", b"inference-header-content-length")
"""All that `envelope_of` reads."""
_CODINGS = ("gzip", "deflate")
_V2_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")


class NeedsOffloadError(Exception):
    """A codec that was told to hurry leaves this to the codec process."""


class RequestMeta(NamedTuple):
    """All of a request but its body."""

    dialect: str
    model: str = ""
    version: str | None = None
    json_length: str | None = None
    """Where the JSON ends and binary tensors begin."""
    coding: str | None = None
    reply_coding: str | None = None
    outputs: str | None = None

    @property
    def route(self) -> str:
        if self.dialect != "v2":
            return "/infer"
        return "/v2/models/{name}/versions/{version}/infer" if self.version else "/v2/models/{name}/infer"


@dataclass(slots=True)
class InferRequest:
    model: StoredModel
    inputs: dict[str, Datum]
    outputs: Sequence[str] | None
    timeout: float | None
    style: Any
    """What `encode` needs to know, as JSON's types."""


@dataclass(slots=True)
class EncodedResponse:
    status: int
    fields: bytes
    """Header lines, but for the length."""
    parts: Sequence[Any]


class Codec(Protocol):
    def guess_model(self, store: StoreReader, envelope: RequestMeta, body: bytes) -> StoredModel | None:
        """Without parsing the body."""

    def decode(self, store: StoreReader, envelope: RequestMeta, body: bytes, hurry: bool) -> InferRequest: ...

    def encode(self, style: Any, answer: InferResult, hurry: bool) -> EncodedResponse: ...


JSON_FIELDS = b"content-type: application/json\r\n"


def envelope_of(raw_path: bytes, headers: Mapping[bytes, bytes]) -> RequestMeta | None:
    """Of a POST, if it is an inference other than a form. Header names are in lower case."""

    def header(name: bytes) -> str | None:
        return headers.get(name, b"").decode("latin-1").strip().lower() or None

    path = unquote(raw_path.decode("latin-1"))
    coding = None if header(b"content-encoding") == "identity" else header(b"content-encoding")
    if path == "/infer":
        is_form = (header(b"content-type") or "").startswith("multipart/")
        return None if is_form else RequestMeta("native", coding=coding if coding in _CODINGS else None)
    if not (match := _V2_PATH.fullmatch(path)):
        return None
    # Most clients list several codings unasked, and compressing tensors usually takes longer than sending them.
    wanted = header(b"accept-encoding") if header(b"accept-encoding") in _CODINGS else None
    return RequestMeta("v2", match[1], match[2], header(b"inference-header-content-length"), coding, wanted)


def header_pairs(fields: bytes) -> list[tuple[bytes, bytes]]:
    """Header lines, as ASGI takes them."""
    return [(name, value) for line in fields.splitlines() for name, _, value in [line.partition(b": ")]]


def check_outputs(model: StoredModel, wanted: Sequence[Any]) -> None:
    names = [port.name for port in model.outputs]
    if unknown := [name for name in wanted if name not in names]:
        raise invalid_input(
            f"There is no output named {excerpt(unknown[0])}. The model gives {', '.join(map(repr, names))}."
        )
