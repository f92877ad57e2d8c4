"""The data plane's requests and responses, and the `Codec` that each protocol implements."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from app.dataplane.processing.options import ProcessingOptions
from app.dataplane.sequences import SequenceStep
from engine.errors import GraphferryError, excerpt
from engine.scheduler.types import InferResult
from engine.store.reader import StoredModel, StoreReader
from engine.tensors.ports import Datum, invalid_input

MIN_BULK_BYTES = 8192
"""JSON longer than this is parsed straight into arrays."""
MODEL_SEARCH_BYTES = 512
"""How much of a body's start is enough for `Codec.guess_model`."""
# Work on the event loop is limited to about 20 ms. That is this much to parse in bulk, parse as objects, and encode:
MAX_INLINE_BULK_BYTES = 4 << 20
MAX_INLINE_PLAIN_BYTES = 1 << 18
MAX_INLINE_OUTPUT_BYTES = 1 << 20


class NeedsOffloadError(Exception):
    """Raised by a codec that was called with `inline`, if the work would block the event loop for too long."""


class RequestMeta(NamedTuple):
    """What a transport knows of a request apart from its body."""

    codec: str
    """A key of `make_codecs`."""
    model: str = ""
    version: str | None = None
    json_length: str | None = None
    """Where the JSON ends and binary tensors begin, as the client wrote it."""
    coding: str | None = None
    """How the body is compressed."""
    response_coding: str | None = None
    outputs: str | None = None
    key: str = ""
    """The digest of the client's API key, which keeps its sequences apart from those of other keys."""
    pinned_version: int | None = None
    """Set when a request is decoded again, for the version that its sequence began with."""


@dataclass(slots=True)
class RequestedOutput:
    name: str
    port: str
    """The model's own name for it, which a Triton config may hide."""
    is_binary: bool = False
    has_batch_axis: bool = False
    reshape: tuple[Sequence[int], Sequence[int]] | None = None
    """From a Triton config: the shape that the model gives, and the shape that the client sees."""
    classes: int = 0
    """If not 0, this many top classes are sent in place of the scores."""
    labels: Sequence[str] = ()


@dataclass(slots=True)
class ResponseOptions:
    """What encoding needs besides the result. Each codec fills the fields that its protocol has."""

    model: str
    version: int | None = None
    request_id: str | None = None
    outputs: Sequence[RequestedOutput] = ()
    runtime: str | None = None
    warnings: Sequence[dict[str, str]] = ()
    processing: ProcessingOptions | None = None
    sequence: SequenceStep | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> ResponseOptions:
        outputs = [RequestedOutput(**each) for each in fields["outputs"]]
        processing = fields["processing"] and ProcessingOptions.from_json(fields["processing"])
        sequence = fields["sequence"] and SequenceStep(**fields["sequence"])
        return cls(**{**fields, "outputs": outputs, "processing": processing, "sequence": sequence})


@dataclass(slots=True)
class InferRequest:
    model: StoredModel
    inputs: dict[str, Datum]
    outputs: Sequence[str] | None
    timeout: float | None
    response_options: ResponseOptions


@dataclass(slots=True)
class EncodedResponse:
    parts: Sequence[Any]
    """The body, as buffers, so that large tensors are not copied."""
    json_length: int | None = None
    """Where the JSON ends, if binary tensors follow it."""
    coding: str | None = None


Reply = EncodedResponse | GraphferryError


class Codec(Protocol):
    """A wire format. With `inline` a method runs on the event loop, and may raise `NeedsOffloadError`."""

    def guess_model(self, store: StoreReader, meta: RequestMeta, body: bytes) -> StoredModel | None:
        """The request's model, if it can be found without parsing the body. Load shedding uses this."""

    def decode(self, store: StoreReader, meta: RequestMeta, body: bytes, inline: bool) -> InferRequest: ...

    def encode(self, options: ResponseOptions, result: InferResult, inline: bool) -> EncodedResponse: ...


def check_outputs(names: Collection[str], wanted: Iterable[Any]) -> None:
    if unknown := [name for name in wanted if name not in names]:
        raise invalid_input(
            f"There is no output named {excerpt(unknown[0])}. The model gives {', '.join(map(repr, names))}."
        )
