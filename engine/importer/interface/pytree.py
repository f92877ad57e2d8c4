"""Describes how an argument or a state attribute is flattened into named inputs.

For example, `batch: Dict[str, Tensor]` gives the inputs `batch.ids` and `batch.mask`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.importer.interface.outputs import as_tensor

NUMBERS = {"int": "int64", "float": "float64", "bool": "bool"}
"""The leaf kinds that hold one Python number, with the dtype of their input."""
TEXTS = ("str", "strings")
"""The leaf kinds that hold text. The value of `strings` is a NumPy vector."""


@dataclass(frozen=True)
class InputTree:
    kind: str
    """A leaf is one input: `tensor`, `int`, `float`, `bool`, `str`, `sequence`, a list sent as a vector
    (`numbers`, `strings`), or a list of numbers sent as a sequence (`scalars`).

    `tuple`, `list`, `dict` and `optional` have parts. `none` takes no input.
    """
    name: str
    parts: tuple[InputTree, ...] = ()
    keys: tuple[Any, ...] = ()
    """A dict's keys. For `numbers`, the kind of number."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> InputTree:
        return cls(fields["kind"], fields["name"], tuple(map(cls.from_json, fields["parts"])), tuple(fields["keys"]))

    @property
    def is_input(self) -> bool:
        return self.kind not in ("tuple", "list", "dict", "optional", "none")

    def leaves(self) -> Iterator[InputTree]:
        if self.is_input:
            yield self
        for part in self.parts:
            yield from part.leaves()

    def assemble(self, parts: list[Any]) -> Any:
        if self.kind == "dict":
            return dict(zip(self.keys, parts, strict=True))
        return None if self.kind == "none" else tuple(parts) if self.kind == "tuple" else parts

    def fill(self, given: Mapping[str, Any], default: Any = None) -> Any:
        """Builds the nested value from inputs by name. An optional tree with none of its inputs gives `default`."""
        if self.kind == "optional":
            is_given = any(given.get(leaf.name) is not None for leaf in self.leaves())
            return self.parts[0].fill(given) if is_given else default
        if not self.is_input:
            return self.assemble([part.fill(given) for part in self.parts])
        if (datum := given.get(self.name)) is None:
            raise KeyError(self.name)
        if self.kind == "scalars":
            return [item.item() for item in datum]
        return datum.tolist() if self.kind in (*NUMBERS, "numbers", "strings") else datum

    def split(self, value: Any) -> dict[str, Any]:
        """The inverse of `fill`."""
        if value is None:
            return {}
        if self.kind == "scalars":
            return {self.name: list(map(as_tensor, value))}
        if self.kind == "strings":
            return {self.name: np.array(value, object)}
        if self.is_input:
            return {self.name: as_tensor(value) if self.kind in (*NUMBERS, "numbers") else value}
        items = [value] if self.kind == "optional" else [value[key] for key in self.keys] if self.keys else value
        pairs = zip(self.parts, items, strict=True)
        return {name: datum for part, item in pairs for name, datum in part.split(item).items()}
