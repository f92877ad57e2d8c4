"""What a user may say about a conversion, checked and in one canonical form."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

from engine.errors import Code, GraphferryError, excerpt
from engine.tensors.dtypes import DTYPES, parse_dtype
from engine.tensors.json_in import MAX_RANK
from engine.tensors.ports import Axis

DEFAULT_OPSET = 21
OPSETS = range(18, 24)
_SIGNATURE_EXAMPLE = '[{"name": "x", "dtype": "float32", "shape": ["batch", 4]}]'


@dataclass(frozen=True)
class Declared:
    """One entry of `signature`. An axis of None is free and unnamed."""

    name: str | None = None
    dtype: str | None = None
    shape: tuple[Axis, ...] | None = None


@dataclass(frozen=True)
class Options:
    signature: tuple[Declared, ...] = ()
    opset: int | None = None
    method: str | None = None
    """None is `forward`."""
    runtime: str | None = None
    """`torch` or `auto`. None is ONNX Runtime."""
    precision: str | None = None
    """`tf32`, `float16` or `int8`. None is the model's own."""
    gradient: dict[str, Any] | None = None
    """For a gradient model, what is differentiated. It is never empty."""

    def to_json(self) -> dict[str, Any]:
        """Only what was given, so that a new option leaves the ids of stored models alone."""
        signature = [
            {key: value for key, value in asdict(entry).items() if value is not None} for entry in self.signature
        ]
        return {key: value for key, value in (vars(self) | {"signature": signature}).items() if value}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Options:
        return replace(cls(**fields), signature=parse_signature(fields.get("signature", [])))


def parse_signature(entries: Any) -> tuple[Declared, ...]:
    if isinstance(entries, dict) and entries.keys() <= {"name", "dtype", "shape"}:
        entries = [entries]
    if not isinstance(entries, list):
        raise _bad(f"must be a list, not {excerpt(entries)}")
    declared = tuple(_parse_entry(position, entry) for position, entry in enumerate(entries))
    names = [entry.name for entry in declared if entry.name]
    if len(set(names)) != len(names):
        raise _bad("gives two inputs the same name")
    return declared


def _parse_entry(position: int, entry: Any) -> Declared:
    if not isinstance(entry, dict):
        raise _bad(f"entry {position} must be an object, not {excerpt(entry)}")
    # A reply's `inputs` can be sent back as they are.
    if unknown := entry.keys() - {"name", "dtype", "shape", "kind", "optional", "role", "key"}:
        raise _bad(f"entry {position} has the unknown key {excerpt(min(unknown))}")
    name, dtype, shape = entry.get("name"), entry.get("dtype"), entry.get("shape")
    if name is not None and not _is_text(name):
        raise _bad(f"entry {position} needs text for a name, not {excerpt(name)}")
    if dtype is not None and parse_dtype(dtype) is None:
        raise _bad(f"entry {position} has the unknown dtype {excerpt(dtype)} (known: {', '.join(list(DTYPES)[:12])})")
    if shape is not None and not (isinstance(shape, list | tuple) and len(shape) <= MAX_RANK):
        raise _bad(f"entry {position} needs a list of at most {MAX_RANK} axes for a shape, not {excerpt(shape)}")
    axes = None if shape is None else tuple(_parse_axis(position, axis) for axis in shape)
    return Declared(name, parse_dtype(dtype), axes)


def _parse_axis(position: int, axis: Any) -> Axis:
    if isinstance(axis, str) and axis.isascii() and axis.removeprefix("-").isdigit() and len(axis) < 19:
        axis = int(axis)
    if isinstance(axis, float) and axis.is_integer():
        axis = int(axis)
    if axis is None or axis == -1:
        return None
    if (type(axis) is int and 0 <= axis < 2**62) or (isinstance(axis, str) and _is_text(axis)):
        return axis
    raise _bad(f"entry {position} has the axis {excerpt(axis)}, which is neither a size nor a name")


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value) and value.isprintable()


def _bad(fault: str) -> GraphferryError:
    return GraphferryError(Code.BAD_REQUEST, f"'signature' {fault}. It looks like {_SIGNATURE_EXAMPLE}.")
