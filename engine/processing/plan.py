"""The `processing` of a model's description: how text or images become its inputs, and what its outputs mean.

A converter works it out from the uploaded files and from trial runs. This module parses none of those files.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from engine.errors import Code, GraphferryError
from engine.tensors.dtypes import DTYPES, Array
from engine.tensors.ports import Axis, Datum, TensorSpec

TOKENIZER_FILE = "tokenizer.json"
"""In a build."""
EMBEDDING = "embedding"
"""The name of the output that pooling gives."""
Role = Literal["ids", "mask", "types", "positions"]
Scores = Literal["softmax", "sigmoid", "none"]


@dataclass(frozen=True)
class TextPlan:
    roles: dict[str, Role]
    """By input name."""
    max_tokens: int | None = None
    truncates_left: bool = False
    fixed_length: int | None = None
    """Only a model whose length is fixed gets padding."""
    pad_id: int = 0
    pads_left: bool = False
    lacks_types: bool = False
    """Whether the model has embeddings for token types, but was exported without an input for them."""
    inverts_mask: bool = False
    """Whether the mask is 1 for padding, as in PyTorch's own attention layers."""

    def feed(self, specs: Sequence[TensorSpec], ids: Array, types: Array) -> dict[str, Array]:
        """The inputs for one text, as a batch of one row."""
        rows = {"ids": ids, "types": types, "mask": np.ones_like(ids)}
        if self.fixed_length:
            missing = self.fixed_length - len(ids)
            sides = (missing, 0) if self.pads_left else (0, missing)
            rows = {
                role: np.pad(row, sides, constant_values=self.pad_id * (role == "ids")) for role, row in rows.items()
            }
        rows["mask"] = rows["mask"] ^ self.inverts_mask
        rows["positions"] = np.arange(len(rows["ids"]))
        return {
            spec.name: rows[self.roles[spec.name]].astype(DTYPES[spec.dtype])[None]
            for spec in specs
            if spec.name in self.roles
        }

    def real_tokens(self, count: int) -> slice:
        """Where a text of `count` tokens lies in its padded row."""
        return slice(-count, None) if self.pads_left else slice(count)


@dataclass(frozen=True)
class ImagePlan:
    """The steps, in order. Sizes are a height and a width."""

    input: str = ""
    shortest_edge: int | None = None
    resize: tuple[int, int] | None = None
    resample: int = 2
    """Pillow's number for the filter."""
    crop: tuple[int, int] | None = None
    rounds_crop: bool = False
    """torchvision rounds the crop's offset to even, and transformers rounds it down."""
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channels: int = 3
    channels_last: bool = False

    @property
    def size(self) -> tuple[int, int] | None:
        """None if it depends on the image."""
        return self.crop or self.resize

    def feed(self, specs: Sequence[TensorSpec], pixels: Array) -> dict[str, Array]:
        """The inputs for one image, as a batch of one row."""
        return {
            spec.name: pixels.astype(DTYPES[spec.dtype], copy=False)[None] for spec in specs if spec.name == self.input
        }


@dataclass(frozen=True)
class Pooling:
    method: Literal["mean", "cls", "last", "model"]
    output: str
    dimensions: int

    def embed(self, row: Array, tokens: slice, dimensions: int | None = None) -> Array:
        """One row of the model's output as a vector of length 1, which is first cut to `dimensions`."""
        if self.method == "mean":
            row = row[tokens].mean(0, np.float32)
        elif self.method != "model":
            row = row[tokens][0 if self.method == "cls" else -1]
        vector = row.ravel()[:dimensions].astype(np.float32)
        return vector / max(float(np.linalg.norm(vector)), 1e-12)


@dataclass(frozen=True)
class Labels:
    names: list[str]
    output: str
    scores: Scores
    """The function that turns the output into scores."""

    def top(self, output: Datum, count: int) -> list[list[dict[str, Any]]]:
        """The best `count` of each row."""
        if not isinstance(output, np.ndarray) or not has_classes(output.shape, len(self.names)):
            raise GraphferryError(
                Code.MODEL_FAILED,
                f"For this input, output {self.output!r} does not have {len(self.names)} scores in each row, one for "
                "each label. Send another size, or convert the model without 'labels'.",
            )
        rows = output.reshape(-1, len(self.names)).astype(np.float64)
        order = np.argsort(-rows, axis=1, kind="stable")[:, :count]
        with np.errstate(all="ignore"):
            if self.scores == "softmax":
                rows = np.exp(rows - rows.max(1, keepdims=True))
                rows /= rows.sum(1, keepdims=True)
            elif self.scores == "sigmoid":
                rows = 1 / (1 + np.exp(-rows))
        return [
            [{"label": self.names[index], "index": index, "score": _json_number(row[index])} for index in indices]
            for row, indices in zip(rows, order.tolist(), strict=True)
        ]


def has_classes(shape: Sequence[Axis], count: int) -> bool:
    """Whether it is [batch, classes] with any further axes of 1, or [classes], or [batch] for one class."""
    if len(shape) == 1:
        return count in (1, shape[0])
    return len(shape) > 1 and [axis for axis in shape[1:] if axis != 1] == [count] * (count > 1)


def _json_number(value: float) -> float | str:
    if np.isfinite(value):
        return float(value)
    return "NaN" if np.isnan(value) else "Infinity" if value > 0 else "-Infinity"


@dataclass(frozen=True)
class Processing:
    text: TextPlan | None = None
    image: ImagePlan | None = None
    pooling: Pooling | None = None
    labels: Labels | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Processing:
        parts: dict[str, Any] = {"text": TextPlan, "image": ImagePlan, "pooling": Pooling, "labels": Labels}
        return cls(**{name: parts[name](**part) for name, part in fields.items() if part})

    def summary(self) -> dict[str, Any]:
        """What the API shows of it."""
        fields: dict[str, Any] = {}
        if self.text:
            fields["text"] = {"max_tokens": self.text.max_tokens}
        if self.image:
            fields["image"] = {"size": self.image.size}
        if self.pooling:
            fields |= {"pooling": self.pooling.method, "dimensions": self.pooling.dimensions}
        if self.labels:
            fields |= {"labels": len(self.labels.names), "scores": self.labels.scores}
        return fields


NO_PROCESSING = Processing()
