"""What the clients take and return."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NotRequired, Self, TypeAlias, TypedDict

FilePath: TypeAlias = str | os.PathLike[str]


class ConvertOptions(TypedDict, total=False):
    """The fields of `POST /convert`. None counts as absent."""

    name: str | None
    signature: Sequence[Mapping[str, Any]] | None
    opset: int | None
    method: str | None
    precision: str | None
    runtime: str | None
    batching: bool | None
    state: Mapping[str, str | int] | None
    """For sequences: each state input's name, and the name or position of the output that feeds it."""
    tokenizer: Any
    """A path to tokenizer.json, or a fast tokenizer."""
    pooling: Literal["mean", "cls", "last", "model"] | None
    max_tokens: int | None
    preprocessor: Any
    """A path to preprocessor_config.json, its content as a dict, an image processor, or "imagenet"."""
    labels: Any
    """A path, a list, a dict by index, or a transformers config."""


class Port(TypedDict):
    """An input or output. In its shape, a number is a fixed axis and a string a free one."""

    name: str
    dtype: str
    shape: list[int | str | None] | None
    kind: NotRequired[Literal["sequence", "map"]]
    optional: NotRequired[bool]
    key: NotRequired[str]
    role: NotRequired[Literal["state"]]


class Verification(TypedDict):
    status: Literal["passed", "partial", "skipped", "withdrawn"]
    runs: int
    max_abs_error: NotRequired[float | None]
    unfinished: NotRequired[bool]
    detail: NotRequired[str]


class ModelWarning(TypedDict):
    code: str
    detail: str


class Label(TypedDict):
    label: str
    index: int
    score: float


@dataclass
class Model:
    """A stored model. `description` has all that the server says of it."""

    id: str
    names: list[str]
    runtime: str
    inputs: list[Port]
    outputs: list[Port]
    constraints: list[str]
    verification: Verification
    warnings: list[ModelWarning]
    description: dict[str, Any] = field(repr=False)

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> Self:
        values: dict[str, Any] = {each.name: description.get(each.name, []) for each in fields(cls)}
        values["description"] = description
        return cls(**values)


class Result(dict[str, Any]):
    """The outputs by name: NumPy arrays, or a list of them for a sequence, a dict for a map, and None if absent."""

    def __init__(self, outputs: Mapping[str, Any], model: str, top: list[list[Label]] | None = None) -> None:
        super().__init__(outputs)
        self.model = model
        """The id of the model that answered."""
        self.top = top or []
        """The best labels for each row, if the model has labels."""
