"""Names a model's results as flat outputs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.importer.interpreter.interpreter import Instance, Interpreter
from engine.importer.ir.attributes import Record
from engine.torch_private import tree_leaves, tree_map

Path = tuple[Any, ...]
"""The indices and keys that lead to a value."""
EACH = None
"""A path element for every item of a list, which makes the output a sequence."""


@dataclass(frozen=True)
class Output:
    name: str
    path: Path


def children(value: Any, label: str) -> Iterator[tuple[Any, str, Any]] | None:
    """The key, label and value of each child, or None for a leaf.

    A label is made of dict keys and field names. Positions are added only below one of those.
    """
    if isinstance(value, dict | Instance):
        return ((key, join_label(label, key), item) for key, item in _fields(value).items())
    if hasattr(value, "_fields"):
        return ((i, join_label(label, name), value[i]) for i, name in enumerate(value._fields))
    if isinstance(value, list | tuple):
        return ((i, label and f"{label}.{i}", item) for i, item in enumerate(value))
    return None


def _fields(value: Any) -> Any:
    return value.attributes if isinstance(value, Instance) else value


def load_fields(interpreter: Interpreter, result: Any) -> None:
    """Completes the returned objects that come from the file, since their fields are loaded only as they are read."""
    for leaf in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Instance)):
        if isinstance(leaf.native, Record):
            fields = {name: interpreter.get_attribute(leaf, name) for name in vars(leaf.native)}
            leaf.attributes.clear()  # for the class's order of fields
            leaf.attributes.update(fields)
        load_fields(interpreter, leaf.attributes)


def with_fields(result: Any) -> Any:
    """PyTorch's result, with each object of a scripted class replaced by a dict of its fields."""
    return tree_map(lambda leaf: with_fields(vars(leaf)) if isinstance(leaf, Record) else leaf, result)


def join_label(label: str, key: Any) -> str:
    return f"{label}.{key}" if label else str(key)


def name_outputs(labels: dict[Path, str], example: Any, taken: Collection[str]) -> list[Output]:
    """Outputs that the example produces are numbered first, so that an optional output does not renumber the others."""
    taken = set(taken)
    outputs = []
    for number, path in enumerate(sorted(labels, key=lambda path: pick(example, path) is None)):
        name = labels[path] or ("output" if path in ((), (EACH,)) else f"output_{number}")
        outputs.append(Output(unique_name(name, taken), path))
    return outputs


def unique_name(name: str, taken: set[str]) -> str:
    """Returns `name`, with `_out` appended until it is unique, and adds it to `taken`."""
    name = next(candidate for n in itertools.count() if (candidate := name + "_out" * n) not in taken)
    taken.add(name)
    return name


def pick(value: Any, path: Sequence[Any]) -> Any:
    """The value at `path` in a real result: a tensor, a list of tensors, a string, or None."""
    if value is None or not path:
        if isinstance(value, Tensor | int | float):
            return as_tensor(value)
        return value if isinstance(value, str) else None
    if path[0] is EACH:
        return [pick(item, path[1:]) for item in value]
    try:
        return pick(_fields(value)[path[0]], path[1:]) if isinstance(value, dict | list | tuple | Instance) else None
    except (KeyError, IndexError, TypeError):
        return None


def as_tensor(value: Any) -> Tensor:
    """A result as a plain tensor. Python floats become float64, and quantised tensors are dequantised."""
    if isinstance(value, Tensor):
        return value.dequantize() if value.is_quantized else value.detach()
    is_float = isinstance(value[0] if isinstance(value, list) and value else value, float)
    return torch.tensor(value, dtype=torch.float64 if is_float else torch.int64 if value == [] else None)
