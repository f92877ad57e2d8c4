"""Converts a traced result to ONNX outputs: tensors, sequences and optionals."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir
from torch import Tensor

from engine.importer.interface.outputs import EACH, Path, children
from engine.importer.interpreter.builtins import SYMBOLIC, UNSET, ModelRaisedError
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.control_flow.branches import collapsed, for_each_option
from engine.lower.control_flow.lattice import AnyTensor, Invariant, OneOf, Struct, kind_of, walk
from engine.lower.control_flow.lists import as_static_list, mapped
from engine.lower.control_flow.packing import Part, as_value, by_option, parts, unflatten_value
from engine.lower.control_flow.values import ABSENT, Choice, SymbolicKey, Unknown, dynamic_list_of, narrowed
from engine.lower.rules.helpers import NUMBER_DTYPES, is_static
from engine.lower.tracing.quantised import is_quantised
from engine.lower.tracing.tracer import current
from engine.tensors.torch_arrays import onnx_dtype

Shape = list[Any] | None


@dataclass(frozen=True)
class _SequenceOutput:
    part: Part
    value: ir.Value


def flatten(value: Any, label: str = "", path: Path = ()) -> dict[Path, tuple[str, Any]]:
    """The label and the value of each output, depth first."""
    value = collapsed(narrowed(value))
    if isinstance(value, Choice):
        return _flatten_choice(value, label, path)
    if isinstance(value, list | dict):
        current().mutations.check(current().mutations.container(value))
    if dynamic := dynamic_list_of(value):
        if is_static(dynamic.length):
            return flatten(as_static_list(value), label, path)
        is_dict = isinstance(dynamic.item, Struct) and dynamic.item.kind is dict
        if is_dict and any(getattr(abstract, "value", None) is ABSENT for abstract in walk(dynamic.item)):
            dynamic = mapped(value, _with_every_key)[0]
        if any(isinstance(abstract, OneOf) for abstract in walk(dynamic.item)):
            raise UnsupportedError("it is a list of varying length whose items differ in kind, dtype or rank")
        current().mutations.check(dynamic)
        item = unflatten_value(dynamic.item, map(_SequenceOutput, parts(dynamic.item), dynamic.sequences))
        return flatten(item, label, (*path, EACH))
    if isinstance(value, dict) and any(isinstance(key, SymbolicKey) for key in value):
        raise UnsupportedError("it is a dict with a key that only the request knows")
    if (found := children(value, label)) is not None:
        return {k: leaf for key, name, item in found for k, leaf in flatten(item, name, (*path, key)).items()}
    return {} if value is None or value is ABSENT else {path: (label, value)}


def _with_every_key(item: dict[Any, Any]) -> dict[Any, Any]:
    """Checks that a dict in a returned list has each key that any may have. A sequence output cannot have gaps."""

    def present(key: Any, value: Any) -> list[Any]:
        if value is ABSENT:
            raise ModelRaisedError(f"only some of the returned dicts have the key {key!r}, which needs runtime=torch")
        return [value]

    return {
        key: for_each_option(value, partial(present, key))[0] if isinstance(value, Choice) else value
        for key, value in item.items()
    }


def _flatten_choice(choice: Choice, label: str, path: Path) -> dict[Path, tuple[str, Any]]:
    """Turns a choice between structures into one choice per output, with None where an option lacks that output."""
    found = {tag: flatten(option, label, path) for tag, option in choice.possible()}

    def options(key: Path) -> list[Any]:
        return [found[tag].get(key, ("", None))[1] if tag in found else UNSET for tag in range(len(choice.options))]

    return {key: (name, Choice(choice.tag, options(key))) for own in found.values() for key, (name, _) in own.items()}


def emit(leaf: Any) -> tuple[ir.Value, Shape]:
    """Converts one value from `flatten` to an ONNX value, and gives its shape."""
    ends = _alternatives(leaf)
    kinds, shapes = zip(*(describe_leaf(end) for end in ends if end is not None), strict=True)
    if any(kind != kinds[0] for kind in kinds):
        raise UnsupportedError("its dtype depends on a branch")
    # ONNX's checker requires a rank on every output that is not optional.
    build, optional = current().builder, ir.OptionalType(kinds[0]) if len(ends) > 1 else None

    def convert(value: Any) -> list[ir.Value]:
        if isinstance(value, Choice):
            return by_option(value, convert)
        if optional and value is None:
            return [build.typed(optional, "Optional", type=ir.AttrTypeProto("type", ir.TypeAndShape(kinds[0], None)))]
        if is_quantised(value):
            plain = current().value(value)
        else:
            plain = value.value if isinstance(value, _SequenceOutput) else as_value(value)
        return [build.typed(optional, "Optional", plain) if optional else plain]

    return convert(leaf)[0], shapes[0] if len(shapes) == 1 else None


def _alternatives(leaf: Any) -> list[Any]:
    if not isinstance(leaf, Choice):
        return [leaf]
    return [end for _, option in leaf.possible() for end in _alternatives(option)]


def describe_leaf(leaf: Any) -> tuple[ir.TypeProtocol, Shape]:
    if isinstance(leaf, Unknown):
        raise UnsupportedError(leaf.reason)
    if isinstance(leaf, (int, float, *SYMBOLIC)):
        return ir.TensorType(onnx_dtype(NUMBER_DTYPES[kind_of(leaf)])), []
    abstract = leaf.part if isinstance(leaf, _SequenceOutput) else leaf
    if isinstance(abstract, Tensor | AnyTensor) and abstract.dtype.is_complex:
        raise UnsupportedError("it is a complex tensor, which ONNX cannot return (torch.view_as_real gives a real one)")
    if isinstance(leaf, _SequenceOutput):
        assert leaf.value.type is not None
        return leaf.value.type, [n.value if isinstance(n, Invariant) else None for n in getattr(abstract, "shape", ())]
    if isinstance(leaf, Tensor):
        return ir.TensorType(onnx_dtype(leaf.dtype)), list(leaf.shape)
    raise UnsupportedError(f"it is a {type(leaf).__name__}, and only tensors and numbers can be returned")
