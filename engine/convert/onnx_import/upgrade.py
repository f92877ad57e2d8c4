"""Upgrades from old opsets that onnx's version converter lacks or gets wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from engine.convert.onnx_import.errors import rank_of
from engine.graph.builder import Builder, schema_of
from engine.passes.rewriter import Replacement, attributes_of, replace_nodes

OLDEST_OPSET = 7
_DROPPED = frozenset(("consumed_inputs", "is_test", "output_sequence", "broadcast"))


def flatten_hardmax(model: ir.Model) -> None:
    """Before opset 13, Hardmax works on all axes from `axis` onwards together. On a matrix, both meanings agree."""

    def flattened(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
        matrix = b.Flatten(*node.inputs, axis=node.attributes.get_int("axis", 1))
        return [b.Reshape(b.Hardmax(matrix, axis=1), b.Shape(*node.inputs))]

    _replace_each(model, "Hardmax", flattened)


def round_up_when_shrinking(model: ir.Model) -> None:
    """For a model converted from opset 10, where nearest-neighbour Resize rounds up on an axis that shrinks."""

    def in_two_steps(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
        (x, roi, scales, *_), attributes = node.inputs, attributes_of(node)
        known = scales and ir.convenience.get_const_tensor(scales)
        if attributes.get("mode", "nearest") != "nearest" or (known and known.numpy().min() >= 1):
            return []
        shrunk = b.Resize(x, roi, b.Min(scales, [1]), **attributes | {"nearest_mode": "ceil"})
        return [b.Resize(shrunk, roi, b.Max(scales, [1]), **attributes)]

    _replace_each(model, "Resize", in_two_steps)


def _replace_each(model: ir.Model, op_type: str, replacement: Replacement) -> None:
    """Replaces only the existing nodes, and not those that the replacement creates."""
    old = {node for node in model.graph.all_nodes() if (node.domain, node.op_type) == ("", op_type)}
    replace_nodes(model, lambda build, node: replacement(build, node) if node in old else [])


def upgrade_to_opset_7(model: ir.Model) -> None:
    """Converts opsets 1 to 6 to opset 7, the oldest that ONNX Runtime reads."""
    own = model.opset_imports[""]
    old = {
        node
        for node in model.graph.all_nodes()
        if not node.domain
        and onnx.defs.has(node.op_type, own)
        and schema_of(node.op_type, OLDEST_OPSET).since_version > own
    }
    model.opset_imports[""] = OLDEST_OPSET
    replace_nodes(model, lambda build, node: _upgraded(build, node, own) if node in old else [])


def _upgraded(b: Builder, node: ir.Node, own: int) -> Sequence[ir.Value]:
    inputs: list[Any] = list(node.inputs)
    given = attributes_of(node)
    attributes = {name: value for name, value in given.items() if name not in _DROPPED}
    match node.op_type:
        case "PRelu":
            if inputs[1].shape is None or (len(inputs[1].shape) == 1 and inputs[1].shape != [1]):  # one per channel
                inputs[1] = _aligned(b, node, 1)
        case "Cast" if isinstance(attributes["to"], str):
            attributes["to"] = int(ir.DataType[attributes["to"].upper()])
        case "Concat":
            attributes.setdefault("axis", 1)
        case "Pad" if "paddings" in attributes:
            attributes["pads"] = attributes.pop("paddings")
        case "LpPool" | "GlobalLpPool" if attributes.get("p", 2) % 1 == 0:
            attributes["p"] = int(attributes.get("p", 2))
        case "Reshape" if "shape" in attributes:
            inputs.append(list(attributes.pop("shape")))
        case "Selu" if own < 6:
            attributes = {"alpha": 1.6732, "gamma": 1.0507} | attributes
        case "Tile" if own < 6:
            repeated = b.cast(
                b.Equal(list(range(rank_of(node, 0))), b.cast(inputs[2], ir.DataType.INT64)), ir.DataType.INT64
            )
            inputs = [inputs[0], b.Add(b.Mul(repeated, b.Sub(b.cast(inputs[1], ir.DataType.INT64), 1)), 1)]
        case "Upsample":
            attributes["scales"] = [1.0, 1.0, attributes.pop("height_scale"), attributes.pop("width_scale")]
            attributes["mode"] = attributes.get("mode", "nearest").removeprefix("bi")
        case _ if "broadcast" in schema_of(node.op_type, own).attributes and "axis" in attributes:
            axis = attributes.pop("axis")
            inputs[1] = _aligned(b, node, axis) if given.get("broadcast") else inputs[1]
    return b.node(node.op_type, inputs, attributes, len(node.outputs))


def _aligned(b: Builder, node: ir.Node, axis: int) -> ir.Value | None:
    """The second input, reshaped so that its first axis aligns with `axis` of the first input."""
    rank, own_rank = rank_of(node, 0), rank_of(node, 1)
    missing = list(range(own_rank, rank - (axis + rank if axis < 0 else axis)))
    return b.Unsqueeze(node.inputs[1], axes=missing) if missing else node.inputs[1]
