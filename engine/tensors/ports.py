"""Describes a model's inputs and outputs, and checks given tensors against them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from engine.errors import Code, GraphferryError, excerpt
from engine.tensors.dtypes import DTYPES, Array

Axis: TypeAlias = int | str | None
Datum: TypeAlias = "Array | list[Datum] | dict[Any, Datum] | None"
"""What one input or output holds: a tensor, a sequence, a map, or an absent optional."""


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """One input or output. A shape of None has an unknown rank; `key` is the dtype of a map's keys."""

    name: str
    dtype: str
    shape: tuple[Axis, ...] | None
    kind: str = "tensor"
    optional: bool = False
    key: str | None = None
    role: str | None = None

    def to_json(self) -> dict[str, Any]:
        fields = {"name": self.name, "dtype": self.dtype, "shape": None if self.shape is None else list(self.shape)}
        kind = None if self.kind == "tensor" else self.kind
        extras = {"kind": kind, "optional": bool(self.optional), "key": self.key, "role": self.role}
        return fields | {name: value for name, value in extras.items() if value}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> TensorSpec:
        shape = fields["shape"]
        return cls(**{**fields, "shape": None if shape is None else tuple(shape)})

    def as_tensor(self) -> TensorSpec:
        """A sequence of single strings as one vector, for protocols that have no sequences. Any other is unchanged."""
        is_texts = (self.kind, self.dtype, self.shape) == ("sequence", "string", ())
        return replace(self, kind="tensor", shape=(None,)) if is_texts else self

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype} {'of any shape' if self.shape is None else show_shape(self.shape)})"


def show_shape(shape: Sequence[Axis]) -> str:
    return "[" + ", ".join("?" if axis is None else str(axis) for axis in shape) + "]"


def invalid_input(detail: str) -> GraphferryError:
    return GraphferryError(Code.INVALID_INPUT, detail)


def check_size(name: str, shape: Sequence[int], dtype: str, limit_mb: int | None) -> None:
    if limit_mb and math.prod(shape) * DTYPES[dtype].itemsize > limit_mb << 20:
        raise GraphferryError(
            Code.TOO_LARGE,
            f"Input {name!r} has shape {show_shape(shape)}, which as {dtype} is larger than {limit_mb} MiB. "
            "Send less, or raise --max-tensor-mb.",
        )


def check_names(specs: Sequence[TensorSpec], given: Collection[str]) -> None:
    known = {spec.name for spec in specs}
    problems = [f"there is no input named {excerpt(name)}" for name in given if name not in known][:8]
    problems += [f"input {spec.name!r} is missing" for spec in specs if not spec.optional and spec.name not in given]
    if problems:
        text = "; ".join(problems)
        expected = ", ".join(map(str, specs)) or "no inputs"
        raise invalid_input(f"{text[0].upper()}{text[1:]}. The model takes {expected}.")


def check_shapes(specs: Sequence[TensorSpec], values: Mapping[str, Any]) -> None:
    """Checks each tensor's rank and fixed axes, and that axes with the same name have the same size."""
    seen: dict[str, tuple[int, str]] = {}
    for spec in specs:
        value = values.get(spec.name)
        if value is None or spec.shape is None or spec.kind != "tensor":
            continue
        if len(value.shape) != len(spec.shape):
            raise _wrong_rank(spec.name, spec.shape, value.shape)
        for position, (axis, size) in enumerate(zip(spec.shape, value.shape, strict=True)):
            if isinstance(axis, str):
                first_size, first_name = seen.setdefault(axis, (size, spec.name))
                if first_size != size:
                    raise _wrong_shape(
                        spec.name, spec.shape, value.shape,
                        f"axis {position} has size {size}, but {axis!r} is {first_size} in input {first_name!r}",
                    )  # fmt: skip
            elif axis is not None and axis != size:
                raise _wrong_shape(spec.name, spec.shape, value.shape, f"axis {position} must be {axis}, not {size}")


def _wrong_rank(name: str, expected: Sequence[Axis], got: Sequence[int]) -> GraphferryError:
    reason = f"rank {len(expected)} is needed, not {len(got)}"
    if len(got) == len(expected) - 1 and all(
        not isinstance(axis, int) or axis == size for axis, size in zip(expected[1:], got, strict=True)
    ):
        reason += f". The batch axis seems to be missing: send shape {show_shape([1, *got])}"
    return _wrong_shape(name, expected, got, reason)


def _wrong_shape(name: str, expected: Sequence[Axis], got: Sequence[int], reason: str) -> GraphferryError:
    return invalid_input(f"Input {name!r} expects shape {show_shape(expected)} but got {show_shape(got)}: {reason}.")
