"""Parses the pytree specs that say how an exported program's flat inputs and outputs nest."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tree:
    children: tuple[Tree, ...] | None
    """None for a leaf."""
    keys: tuple[Any, ...] = ()
    """The keys of a dict, or the fields of a named tuple or dataclass."""
    class_name: str = ""

    @classmethod
    def parse(cls, text: str, named_tuples: Mapping[str, Any]) -> Tree:
        def read(spec: Mapping[str, Any]) -> Tree:
            if spec["type"] is None:
                return cls(None)
            children, context = tuple(map(read, spec["children_spec"])), spec["context"]
            if spec["type"] == "collections.namedtuple":
                return cls(children, tuple(named_tuples.get(context, {}).get("field_names", ())), context)
            keys = json.loads(context) if isinstance(context, str) and context.startswith("[") else context
            if isinstance(keys, dict):
                keys = keys.get("dict_context")
            if isinstance(keys, list) and keys and isinstance(keys[0], list):  # a dataclass lists its empty fields too
                keys = keys[0]
            has_keys = isinstance(keys, list) and len(keys) == len(children)
            return cls(children, tuple(keys) if has_keys else (), spec["type"])

        return read(json.loads(text)[1])

    def classes(self) -> Iterator[str]:
        yield self.class_name
        for child in self.children or ():
            yield from child.classes()

    def nest(self, leaves: Iterator[Any], *, keyed: bool) -> Any:
        """Nests `leaves` in tuples or, with `keyed`, in dicts wherever there are keys."""
        if self.children is None:
            return next(leaves)
        items = tuple(child.nest(leaves, keyed=keyed) for child in self.children)
        return dict(zip(self.keys, items, strict=True)) if keyed and self.keys else items
