"""Inputs that a request nests as the model's own arguments do: `{"batch": {"ids": ...}}` for the input `batch.ids`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from engine.tensors.ports import TensorSpec


def unnest(ports: Sequence[TensorSpec], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """By the names of the ports, as far as they fit. The items of a sequence may come as `xs.0`, `xs.1`..."""
    names = [port.name for port in ports]
    stems = {port.name.partition(".")[0] for port in ports if not port.role}
    if len(stems) == 1 and not any(key.partition(".")[0] in stems or key in names for key in inputs):
        stem = stems.pop()
        inputs = {stem: dict(inputs)} if stem not in names else inputs  # the only argument is a dict, and came bare
    flat = {name: part for key, value in inputs.items() for name, part in _parts(names, key, value)}
    for port in ports:
        if port.kind == "sequence" and port.name not in flat:
            while (key := f"{port.name}.{len(flat.get(port.name, ()))}") in flat and key not in names:
                flat.setdefault(port.name, []).append(flat.pop(key))
    return flat


def _parts(names: Sequence[str], name: str, value: Any) -> Iterator[tuple[str, Any]]:
    below = [other.removeprefix(f"{name}.") for other in names if other.startswith(f"{name}.")]
    fields = list(dict.fromkeys(other.partition(".")[0] for other in below))
    if name in names or not below or not isinstance(value, dict | list | None):
        yield name, value
    elif isinstance(value, list) and len(value) != len(fields):
        yield from ((f"{name}.{index}", item) for index, item in enumerate(value[: len(fields) + 1]))
    else:
        for key, item in zip(fields, value, strict=True) if isinstance(value, list) else (value or {}).items():
            yield from _parts(names, f"{name}.{key}", item)
