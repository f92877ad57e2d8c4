"""Keeps ONNX Runtime from fusing a residual sum with the layer norm after it.

Its SkipLayerNormalization kernel for the CPU takes about five times as long as the Add and LayerNormalization that it
replaces. The optimiser looks for an Add, and leaves a Sum alone.
"""

from __future__ import annotations

import onnx_ir as ir

_SUM_BROADCASTS = 8
"""From this opset on."""


def keep_sums_apart(model: ir.Model) -> int:
    """Gives the number of nodes changed."""
    if model.opset_imports.get("", 0) < _SUM_BROADCASTS:
        return 0
    sums = [node for node in model.graph if _is_residual(node) and _is_normalised(node.outputs[0])]
    for node in sums:
        node.op_type = "Sum"
    return len(sums)


def _is_residual(node: ir.Node) -> bool:
    if node.op_identifier() != ("", "Add", "") or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    return all(
        value is not None and value.const_value is None and (value.shape is None or value.shape.rank() == 3)
        for value in node.inputs
    )


def _is_normalised(value: ir.Value) -> bool:
    """And not used otherwise. Before opset 17 a layer norm is written out, and starts by subtracting the mean."""
    return {user.op_type for user in value.consumers()} in ({"LayerNormalization"}, {"ReduceMean", "Sub"})
