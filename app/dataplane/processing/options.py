"""What a request asks of a model's own processing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from engine.processing.plan import Labels


@dataclass(slots=True)
class ProcessingOptions:
    field: Literal["text", "images"] | None = None
    """What the request holds in place of tensors. Its inputs then have a list under this name."""
    is_base64: bool = False
    """Of the images, or for `/v1/embeddings` of the vectors."""
    truncate: bool = False
    dimensions: int | None = None
    labels: Labels | None = None
    top_k: int = 5
    tokens: int = 0
    """How many the texts had, once they have been tokenised."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> ProcessingOptions:
        return cls(**{**fields, "labels": fields["labels"] and Labels(**fields["labels"])})
