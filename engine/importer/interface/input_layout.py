"""Flattens a method's arguments into named inputs, using their types and the input names that the user mentions."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from engine.errors import Code, GraphferryError
from engine.importer.interface.pytree import NUMBERS, InputTree
from engine.importer.ir.arguments import Argument, Type
from engine.importer.unsupported import finding
from engine.tensors.ports import invalid_input

_SCALARS = {"Tensor": "tensor", "str": "str", **{kind: kind for kind in NUMBERS}}
_ANY = Type("Union", "Any", tuple(Type(kind, kind) for kind in _SCALARS))


def flatten_argument(kind: Type, name: str, value: Any) -> dict[str, Any]:
    """Flattens a nested value of type `kind` into a dict by input name."""
    if value is None:
        return {}
    if kind.kind == "Optional":
        return flatten_argument(kind.parts[0], name, value)
    if kind.kind == "Dict" and isinstance(value, dict):
        parts = [(key, kind.parts[1], item) for key, item in value.items()]
    elif kind.fields and isinstance(value, dict) and value.keys() <= set(kind.fields):
        parts = [(key, part, value.get(key)) for key, part in zip(kind.fields, kind.parts, strict=True)]
    elif kind.kind == "Tuple" and isinstance(value, list | tuple | np.ndarray) and len(value) == len(kind.parts):
        parts = list(zip(_labels(kind), kind.parts, value, strict=True))
    elif _has_items(kind) and isinstance(value, list | tuple | np.ndarray):
        if not len(value):
            raise invalid_input(f"Argument {name!r} is an empty list, which tells no dtype or rank. Give it an item.")
        parts = [(index, kind.parts[0], item) for index, item in enumerate(value)]
    elif kind.kind in ("Dict", "Tuple") or _has_items(kind):
        raise invalid_input(f"Argument {name!r} is a {kind.text}. Give it in that form, or by parts as '{name}.…'.")
    else:
        return {name: np.asarray(value) if isinstance(value, np.generic) else value}
    flat = (flatten_argument(part, f"{name}.{key}", item) for key, part, item in parts)
    return {leaf: datum for each in flat for leaf, datum in each.items()}


def _has_items(kind: Type) -> bool:
    """Whether it is a list whose items are given one by one. A list of numbers or strings is one vector."""
    return kind.kind == "List" and kind.parts[0].kind not in (*NUMBERS, "str")


def _labels(kind: Type) -> Sequence[Any]:
    return kind.fields or range(len(kind.parts))


def dtypes_differ(values: Iterable[Any]) -> bool:
    return len({value.dtype for value in values if isinstance(value, Tensor | np.ndarray)}) > 1


def input_tree(argument: Argument, name: str, mentioned: Mapping[str, Any]) -> InputTree:
    """`mentioned` has the input names, with any values, from the examples, the signature and the traced inputs."""
    kind = argument.type
    if not argument.has_default or kind.kind == "None":
        return _tree(kind, name, mentioned)
    if kind.kind == "Optional" and argument.default is not None:
        kind = kind.parts[0]
    return _tree(kind if kind.kind == "Optional" else Type("Optional", kind.text, (kind,)), name, mentioned)


def _below(name: str, mentioned: Collection[str]) -> list[str]:
    return [other.removeprefix(f"{name}.") for other in mentioned if other.startswith(f"{name}.")]


def _is_plain(kind: Type) -> bool:
    """Whether the type fully describes the input, so that it needs no example."""
    return kind.kind in NUMBERS or (kind.kind == "Optional" and _is_plain(kind.parts[0]))


def _member(union: Type, example: Any) -> Type:
    """The member of the union that matches the example, or else the most general one."""
    members = {member.kind: member for member in union.parts}
    own = {bool: ["bool"], int: ["int", "float"], float: ["float"], str: ["str"]}.get(type(example), [])
    own = own or (["Tensor", "List"] if isinstance(example, list | np.ndarray) else [])
    return next((members[kind] for kind in (*own, "Tensor", "float", "int") if kind in members), union.parts[0])


def _tree(kind: Type, name: str, mentioned: Mapping[str, Any]) -> InputTree:
    below = _below(name, mentioned)
    match kind.kind:
        case "Optional":
            is_input = name in mentioned or below or _is_plain(kind)
            return InputTree("optional", name, (_tree(kind.parts[0], name, mentioned),) if is_input else ())
        case "Tuple":
            parts = zip(_labels(kind), kind.parts, strict=True)
            return InputTree("tuple", name, tuple(_tree(part, f"{name}.{key}", mentioned) for key, part in parts))
        case "List" if kind.parts[0].kind in NUMBERS:
            return InputTree("numbers", name, keys=(kind.parts[0].kind,))
        case "List" if kind.parts[0].kind == "str":
            return InputTree("strings", name)
        case "List":
            if kind.parts[0].kind == "Tensor" and not dtypes_differ(mentioned[f"{name}.{key}"] for key in below):
                return InputTree("sequence", name)
            indices = [int(head) for key in below if (head := key.partition(".")[0]).isdecimal() and len(head) < 5]
            count = max(indices, default=-1) + 1
            return InputTree("list", name, tuple(_tree(kind.parts[0], f"{name}.{i}", mentioned) for i in range(count)))
        case "Dict" if kind.parts[0].kind in ("str", "int"):
            value = kind.parts[1]
            keys = list(dict.fromkeys(key if value.kind in _SCALARS else key.partition(".")[0] for key in below))
            if kind.parts[0].kind == "int" and not all(key.removeprefix("-").isdecimal() for key in keys):
                raise invalid_input(f"Argument {name!r} is a {kind.text}, so its keys must be integers.")
            typed = tuple(map(int, keys)) if kind.parts[0].kind == "int" else tuple(keys)
            return InputTree("dict", name, tuple(_tree(value, f"{name}.{key}", mentioned) for key in keys), typed)
        case "Union" | "Any":
            return _tree(_member(kind if kind.parts else _ANY, mentioned.get(name)), name, mentioned)
        case "None":
            return InputTree("none", name)
        case plain if plain in _SCALARS:
            return InputTree(_SCALARS[plain], name)
    raise GraphferryError(
        Code.UNSUPPORTED_OP,
        f"Argument {name!r} is a {kind.text}, which a request cannot carry. Give it a default, or wrap the model in "
        "a module that takes tensors, numbers and text, or lists, tuples and dicts of those.",
        unsupported=[finding(f"argument {name}: {kind.text}")],
    )
