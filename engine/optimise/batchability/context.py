"""What a rule is given: a node and the facts about its inputs, with methods that derive those about its outputs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import onnx
import onnx_ir as ir
import sympy

from engine.optimise.batchability.facts import (
    ACROSS,
    UNPROVEN,
    Fact,
    NotIndependentError,
    Size,
    broadcast_size,
    unknown_size,
)
from engine.passes.nodes import constant_tensor
from engine.passes.rewriter import NodeContext

Labels: TypeAlias = Sequence[Hashable | None]
"""A label for each axis, as in einsum. Elements stay independent along a labelled axis, and may mix along a None."""


@dataclass(frozen=True)
class AnalysisContext(NodeContext[Fact]):
    def __getitem__(self, position: int) -> Fact:
        if (fact := self.optional(position)) is None:
            raise NotIndependentError(UNPROVEN)
        return fact

    @property
    def facts(self) -> list[Fact]:
        return [fact for fact in self.inputs if fact]

    def sizes(self, position: int, attribute: str = "") -> list[Size] | None:
        """The elements of an input, or of the attribute that older opsets have in its place. None if omitted."""
        if (numbers := self.attribute(attribute)) is not None:
            return list(map(sympy.Integer, numbers))
        if (fact := self.optional(position)) is None:
            return None
        if fact.elements is None:
            raise NotIndependentError(fact.violation or f"takes its sizes from data, so it {UNPROVEN}")
        return list(fact.elements.flat)

    def axes(self, position: int, rank: int, attribute: str = "axes") -> list[int] | None:
        sizes = self.sizes(position, attribute)
        if sizes is not None and not all(size.is_Integer for size in sizes):
            raise NotIndependentError(f"takes its axes from data, so it {UNPROVEN}")
        return None if sizes is None else [int(size) % max(rank, 1) for size in sizes]

    def propagate(
        self, inputs: Mapping[int, Labels], *outputs: Labels, broadcast: bool = False, allow: Sequence[int] = ()
    ) -> list[Fact]:
        """Propagates the batch axis to the output axis with the same label. Extra outputs reuse the last labels.

        An input without labels must be shared by all requests. `allow` lists the inputs whose elements may change when
        requests are merged, because the caller has checked them.
        """
        labelled: dict[Hashable, list[tuple[Fact, int]]] = {}
        carried = set()
        for position, fact in enumerate(self.inputs):
            if fact is None:
                continue
            if position not in allow and fact.violation:
                raise NotIndependentError(fact.violation)
            labels = inputs.get(position, [None] * fact.rank)
            if len(labels) != fact.rank:
                raise NotIndependentError(UNPROVEN)
            for axis, label in enumerate(labels):
                labelled.setdefault(label, []).append((fact, axis))
            if fact.axis is not None:
                carried.add(labels[fact.axis])
        if len(carried) > 1 or None in carried or any(list(out).count(c) != 1 for out in outputs for c in carried):
            raise NotIndependentError(ACROSS)
        batch_label = next(iter(carried), None)
        rows = _common_rows(labelled[batch_label], broadcast) if carried else None
        results = []
        for number in range(len(self.node.outputs)):
            labels = outputs[min(number, len(outputs) - 1)]
            shape = []
            for axis, label in enumerate(labels):
                places = [] if label is None else labelled.get(label, [])
                size = _common_size([fact.shape[at] for fact, at in places], broadcast)
                shape.append(self._inferred_size(number, axis, len(labels)) if size is None else size)
            where = {"axis": list(labels).index(batch_label), "outer": rows.outer} if rows else {}
            results.append(Fact(tuple(shape), **where))
        return results

    def unbatched(self) -> list[Fact]:
        """The output facts of a node whose inputs are shared by all requests."""
        if len(self._inferred) != len(self.node.outputs):
            raise NotIndependentError(UNPROVEN)
        return [Fact(shape) for shape in self._inferred.values()]

    def _inferred_size(self, output: int, axis: int, rank: int) -> Size:
        shape = self._inferred.get(output, ())
        return shape[axis] if len(shape) == rank else unknown_size()

    @cached_property
    def _inferred(self) -> dict[int, tuple[Size, ...]]:
        """The output shapes that ONNX infers from the input facts. The file's own shapes may be stale."""
        names: dict[Size, str] = {}
        types, constants = {}, {}
        for value, fact in zip(self.node.inputs, self.inputs, strict=True):
            if value is None or fact is None:
                continue
            dtype, name = value.dtype or ir.DataType.FLOAT, str(value.name)
            dims = [int(size) if size.is_Integer else names.setdefault(size, str(len(names))) for size in fact.shape]
            types[name] = onnx.helper.make_tensor_type_proto(int(dtype), dims)
            if fact.values is not None and all(number.is_Integer for number in fact.values.flat):
                constants[name] = onnx.numpy_helper.from_array(fact.values.astype(dtype.numpy()))
            elif (tensor := small_constant(value)) is not None:
                constants[name] = ir.to_proto(tensor)
        try:
            schema = onnx.defs.get_schema(self.node.op_type, self.opset, self.node.domain)
            found = onnx.shape_inference.infer_node_outputs(schema, ir.to_proto(self.node), types, constants)
        except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return {}
        sizes = {name: size for size, name in names.items()}
        return {
            number: tuple(
                sympy.Integer(dim.dim_value) if dim.HasField("dim_value") else sizes.get(dim.dim_param, unknown_size())
                for dim in found[output.name].tensor_type.shape.dim
            )
            for number, output in enumerate(self.node.outputs)
            if output.name in found and found[output.name].tensor_type.HasField("shape")
        }


_MAX_SMALL_CONSTANT = 1024


def small_constant(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of a constant that is cheap to read: not a large weight, and not in a data file."""
    tensor = constant_tensor(value)
    is_small = tensor is not None and not isinstance(tensor, ir.ExternalTensor) and tensor.size <= _MAX_SMALL_CONSTANT
    return tensor if is_small else None


def _common_rows(places: Sequence[tuple[Fact, int]], broadcast: bool) -> Fact:
    first, first_axis = next((fact, axis) for fact, axis in places if fact.axis == axis)
    for fact, axis in places:
        if fact.axis != axis and not (broadcast and fact.shape[axis] == 1):
            raise NotIndependentError("lines the batch axis up with another axis, so it needs one batch size")
        if fact.axis == axis and (fact.shape[axis], fact.outer) != (first.shape[first_axis], first.outer):
            raise NotIndependentError(ACROSS)
    return first


def _common_size(sizes: Sequence[Size], broadcast: bool) -> Size | None:
    if len(set(sizes)) == 1:
        return sizes[0]
    return broadcast_size(sizes) if sizes and broadcast else None
