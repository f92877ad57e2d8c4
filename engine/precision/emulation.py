"""Emulates the rounding of other hardware, so that its error can be measured on any machine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from engine.graph.builder import Builder
from engine.passes.rewriter import attributes_of
from engine.precision.editing import EditableModel
from engine.precision.float16 import WEIGHTED
from engine.torch_private import TorchDispatchMode, tree_map

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_SPLITTER = 2.0**13 + 1
"""Veltkamp splitting: `s*x - (s*x - x)` rounds off the last 13 bits of `x`, which leaves TF32's 10."""
_BFLOAT16_SPLITTER = 2.0**16 + 1
_TORCH_PRODUCTS = frozenset(
    ("mm", "addmm", "bmm", "baddbmm", "addbmm", "convolution", "_convolution", "mkldnn_rnn_layer")
)


def round_every_half(editable: EditableModel) -> bool:
    """Rounds after each float16 node. The CPU provider would stay in float32, with no rounding or overflow."""

    def widened(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
        computes = node.op_type not in ("Cast", "CastLike", "Gather", "If", "Loop", "Scan")
        values = [value for value in (*node.inputs, *node.outputs) if value is not None]
        if not computes or not all(isinstance(value.type, ir.TensorType) for value in values):
            return []
        if not any(x is not None and x.dtype == _HALF for x in node.inputs):
            return []
        inputs = [build.cast(x, _FLOAT) if x is not None and x.dtype == _HALF else x for x in node.inputs]
        results = build.node(node.op_type, inputs, attributes_of(node), len(node.outputs))
        return [build.cast(new, old.dtype or _HALF) for new, old in zip(results, node.outputs, strict=True)]

    return editable.rewrite(widened)


def round_to_tf32(editable: EditableModel) -> bool:
    """Rounds both factors of each matrix product, convolution and recurrent layer to TF32."""
    return _round_products(editable, _SPLITTER, results_too=False)


def round_to_bfloat16(editable: EditableModel) -> bool:
    """Rounds their results as well, which OpenVINO passes on in bfloat16."""
    return _round_products(editable, _BFLOAT16_SPLITTER, results_too=True)


def _round_products(editable: EditableModel, splitter: float, *, results_too: bool) -> bool:
    def shortened(build: Builder, x: ir.Value | None) -> ir.Value:
        scaled = build.Mul(x, splitter)
        short = build.Sub(scaled, build.Sub(scaled, x))
        return build.Where(build.IsNaN(short), x, short)

    def rounded(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
        if node.op_type not in WEIGHTED or node.inputs[0] is None or node.inputs[0].dtype != _FLOAT:
            return []
        inputs = [*(shortened(build, x) for x in node.inputs[:2]), *node.inputs[2:]]
        results = build.node(node.op_type, inputs, attributes_of(node), len(node.outputs))
        return [shortened(build, result) for result in results] if results_too else results

    return editable.rewrite(rounded)


class RoundingToTf32(TorchDispatchMode):
    """Does what `round_to_tf32` does, for a model that PyTorch runs."""

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = op.overloadpacket.__name__ in _TORCH_PRODUCTS
        return op(*(tree_map(_rounded_tensor, args) if is_product else args), **kwargs or {})


def _rounded_tensor(x: Any) -> Any:
    if not isinstance(x, torch.Tensor) or x.dtype != torch.float32 or x.ndim < 2 or x.layout != torch.strided:
        return x
    short = x * _SPLITTER - (x * _SPLITTER - x)
    return torch.where(short.isnan(), x, short)
