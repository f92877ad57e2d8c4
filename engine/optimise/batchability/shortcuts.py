"""Recognises an `If` that only saves work when every row makes the same choice. The guard of int8 convolutions is one.

    If(all(fits), then: a, else: Where(fits, a, b))

Its results are always those of the else branch, so its condition does not tie the rows together.
"""

from __future__ import annotations

import onnx_ir as ir

from engine.passes.nodes import defining_op, producer_if
from engine.passes.rewriter import attributes_of


def is_shortcut(branch: ir.Node) -> bool:
    fits = branch.inputs[0]
    for op_type, to in (("Cast", ir.DataType.BOOL), ("ReduceMin", None), ("Cast", ir.DataType.UINT8)):
        if not (node := producer_if(fits, op_type)) or node.attributes.get_int("to") != to:
            return False
        fits = node.inputs[0]
    usual, general = (branch.attributes[name].as_graph().outputs for name in ("then_branch", "else_branch"))
    return all(
        op_type == "Where" and inputs[0] is fits and _are_same(inputs[1], value)
        for value, (op_type, inputs) in zip(usual, map(defining_op, general), strict=True)
    )


def _are_same(first: ir.Value, second: ir.Value) -> bool:
    a, b = (producer_if(value, "DequantizeLinear") for value in (first, second))
    return bool(a and b and list(a.inputs) == list(b.inputs) and attributes_of(a) == attributes_of(b))
