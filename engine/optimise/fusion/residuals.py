"""Lets ONNX Runtime's blocked (NCHWc) convolutions add a residual in place.

It does so only if it knows that the two shapes are equal. It loses track of dynamic axes, and then copies the residual.
"""

from __future__ import annotations

import onnx

_RESIDUAL, _RANK = 3, 4


def tie_residuals(graph: onnx.GraphProto) -> None:
    """Declares the same shape for each convolution's residual and result, in a graph that ONNX Runtime has optimised.

    That is safe, since the kernel refuses a residual of any other shape.
    """
    groups: dict[str, int] = {}
    for node in graph.node:
        if (node.domain, node.op_type) == ("com.microsoft.nchwc", "Conv") and any(node.input[_RESIDUAL:]):
            groups[node.output[0]] = groups.setdefault(node.input[_RESIDUAL], len(groups))
    described = {value.name: value for value in graph.value_info}
    for name, group in groups.items():
        value = described[name] if name in described else graph.value_info.add()
        axes = [f"axis {axis} of residual {group}" for axis in range(_RANK)]
        value.CopyFrom(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, axes))
