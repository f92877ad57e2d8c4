"""Turns the attributes that one call changes for the next into optional graph inputs and matching outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from engine.importer.interface.outputs import join_label
from engine.importer.interface.pytree import InputTree
from engine.importer.interpreter.interpreter import Instance
from engine.importer.ir.attributes import Record
from engine.lower.control_flow.lattice import (
    AbstractValue,
    AnyList,
    AnyNumber,
    AnyTensor,
    Boundary,
    Invariant,
    OneOf,
    Struct,
    abstract_of,
    generalise,
    walk,
)
from engine.lower.control_flow.packing import pack, unpack
from engine.lower.control_flow.values import Choice, SymbolicKey, Unknown
from engine.lower.signature.inputs import GraphInputs
from engine.lower.signature.outputs import flatten
from engine.lower.tracing.aliasing import binding_of
from engine.lower.tracing.tracer import current
from engine.torch_private import tree_leaves, tree_map


class _UnportableError(Exception):
    pass


def portable_abstract(value: Any) -> AbstractValue:
    """An abstract value that refers to no symbol of this trace, so that the next trace can use it."""
    return generalise(abstract_of(value, Boundary.here()), None)


def changed_attributes(saved: Mapping[str, tuple[Instance, str, Any]]) -> dict[str, Any]:
    """The final values of the attributes that the call assigned, or whose tensors or containers it wrote to."""
    mutations = current().mutations
    touched = mutations.frame.invalidated.union(mutations.frame.written)

    def is_touched(value: Any) -> bool:
        if isinstance(value, Tensor):
            return binding_of(value) in touched
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        return (isinstance(value, list | dict) and mutations.container(value) in touched) or any(map(is_touched, items))

    def is_same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)

    finals = {path: (owner.attributes[name], first) for path, (owner, name, first) in saved.items()}
    return {path: last for path, (last, first) in finals.items() if not is_same(last, first) or is_touched(first)}


def _lay_out(abstract: AbstractValue, name: str, abstracts: dict[str, AbstractValue]) -> InputTree:
    match abstract:
        case AnyNumber():
            abstracts[name] = replace(abstract, natural=False)
            return InputTree(abstract.kind.__name__, name)
        case AnyTensor(dtype=dtype) | AnyList(item=AnyTensor(dtype=dtype)) if not dtype.is_complex:
            abstracts[name] = abstract
            return InputTree("tensor" if isinstance(abstract, AnyTensor) else "sequence", name)
        case AnyList(item=AnyNumber()):
            abstracts[name] = abstract
            return InputTree("scalars", name)
        case Invariant(value=None):
            return InputTree("none", name)
        case Struct(kind=kind, keys=keys) if not any(isinstance(key, SymbolicKey) for key in keys):
            labels = abstract.keys or (kind if isinstance(kind, tuple) else ()) or range(len(abstract.items))
            items = zip(labels, abstract.items, strict=True)
            parts = (_lay_out(item, join_label(name, key), abstracts) for key, item in items)
            form = "tuple" if isinstance(kind, tuple) else "list" if kind is list else "dict"
            return InputTree(form, name, tuple(parts), keys)
        case OneOf(options=options):
            rest = tuple(option for option in options if not (isinstance(option, Invariant) and option.value is None))
            if len(rest) < len(options):
                return InputTree(
                    "optional", name, (_lay_out(OneOf(rest) if len(rest) > 1 else rest[0], name, abstracts),)
                )
            if all(isinstance(o, AnyTensor) and o.dtype == getattr(rest[0], "dtype", None) for o in rest):
                abstracts[name] = abstract
                return InputTree("tensor", name)
    raise _UnportableError


def without_objects(value: Any) -> Any:
    """`value` with each object as a dict of its attributes, which is how inputs and outputs carry it."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Choice):
            return Choice(leaf.tag, list(map(without_objects, leaf.options)))
        if isinstance(leaf, Instance | Record):
            return without_objects(leaf.attributes if isinstance(leaf, Instance) else vars(leaf))
        return leaf

    has_objects = any(isinstance(leaf, Choice | Instance | Record) for leaf in tree_leaves(value))
    return tree_map(plain, value) if has_objects else value


def _with_objects(value: Any, abstract: AbstractValue) -> Any:
    """The inverse of `without_objects`."""
    if isinstance(value, Choice):
        return Choice(value.tag, [_with_objects(option, abstract) for option in value.options])
    struct = next((part for part in walk(abstract) if isinstance(part, Struct)), None)
    if value is None or struct is None or not any(isinstance(getattr(p, "kind", None), str) for p in walk(struct)):
        return value
    parts = list(map(_with_objects, value.values() if struct.keys else value, struct.items))
    contents = dict(zip(struct.keys, parts, strict=True)) if struct.keys else type(value)(parts)
    rebuilt = replace(struct.example, attributes=contents) if isinstance(struct.kind, str) else contents
    current().mutations.register(rebuilt)
    return rebuilt


class StateAttribute:
    """One stateful attribute. If `tree` is None, no graph input can carry it, so no result may depend on it."""

    def __init__(self, path: str, name: str, abstract: AbstractValue, initial: Any) -> None:
        self.path, self._abstract, self._initial = path, abstract, initial
        self._abstracts: dict[str, AbstractValue] = {}
        self.tree: InputTree | None = None
        if initial is not None and any(isinstance(getattr(part, "kind", None), str) for part in walk(abstract)):
            return  # only an object that the model makes itself can be carried
        try:
            tree = _lay_out(abstract, name, self._abstracts)
        except _UnportableError:
            return
        # An omitted input means the saved value, so None can be passed only if it is the saved value.
        if self._abstracts and (initial is None or tree.kind != "optional"):
            self.tree = tree if tree.kind == "optional" else InputTree("optional", name, (tree,))

    @property
    def names(self) -> list[str]:
        return list(self._abstracts) if self.tree else []

    def enter(self, inputs: GraphInputs) -> Any:
        """Declares its inputs, and returns the attribute's value at the start of the call."""
        if self.tree is None:
            return Unknown(f"it depends on {self.path!r}, which the model keeps between calls, and no input can carry")
        for name, abstract in self._abstracts.items():
            inputs.declare_optional(name, abstract)
        return _with_objects(inputs.read(self.tree, self._initial), self._abstract)

    def leave(self, value: Any) -> Iterator[Any]:
        """Yields the value of each of its outputs, given the attribute's value at the end of the call."""
        if self.tree:
            if any(isinstance(abstract, AnyList | OneOf) for abstract in walk(self._abstract)):
                value = unpack(self._abstract, pack(self._abstract, value))
            yield from map(dict(flatten(without_objects(value), self.tree.name).values()).__getitem__, self._abstracts)
