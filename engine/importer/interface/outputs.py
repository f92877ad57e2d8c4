"""A model's results as named outputs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Path = tuple[Any, ...]
"""The indices and keys that lead to a value."""
EACH = None
"""In a path: every item of a list, which makes the output a sequence."""


@dataclass(frozen=True)
class Output:
    name: str
    path: Path


def children(value: Any, label: str) -> Iterator[tuple[Any, str, Any]] | None:
    """The key, the label and the value of each part, or None for a value without parts.

    Dict keys and named-tuple fields make up a label; positions count only below one of those.
    """
    if isinstance(value, dict):
        return ((key, join_label(label, key), item) for key, item in value.items())
    if hasattr(value, "_fields"):
        return ((i, join_label(label, name), value[i]) for i, name in enumerate(value._fields))
    if isinstance(value, list | tuple):
        return ((i, label and f"{label}.{i}", item) for i, item in enumerate(value))
    return None


def join_label(label: str, key: Any) -> str:
    return f"{label}.{key}" if label else str(key)


def name_outputs(labels: dict[Path, str], example: Any, taken: Collection[str]) -> list[Output]:
    """Those that the example gives are numbered first, so that an optional one renames no other."""
    taken = set(taken)
    outputs = []
    for number, path in enumerate(sorted(labels, key=lambda path: pick(example, path) is None)):
        name = labels[path] or ("output" if path in ((), (EACH,)) else f"output_{number}")
        outputs.append(Output(free_name(name, taken), path))
    return outputs


def free_name(name: str, taken: set[str]) -> str:
    """Takes `name`, with `_out` added if it is in use."""
    name = next(candidate for n in itertools.count() if (candidate := name + "_out" * n) not in taken)
    taken.add(name)
    return name


def pick(value: Any, path: Sequence[Any]) -> Any:
    """What a real result holds there: a tensor, a list of them, text, or None."""
    if value is None or not path:
        return (
            as_tensor(value) if isinstance(value, Tensor | int | float) else value if isinstance(value, str) else None
        )
    if path[0] is EACH:
        return [pick(item, path[1:]) for item in value]
    try:
        return pick(value[path[0]], path[1:]) if isinstance(value, dict | list | tuple) else None
    except (KeyError, IndexError, TypeError):
        return None


def as_tensor(value: Any) -> Tensor:
    """Python's floats are float64. A quantised tensor is given as the floats that it stands for."""
    if isinstance(value, Tensor):
        return value.dequantize() if value.is_quantized else value.detach()
    is_float = isinstance(value[0] if isinstance(value, list) and value else value, float)
    return torch.tensor(value, dtype=torch.float64 if is_float else torch.int64 if value == [] else None)
