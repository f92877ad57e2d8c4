"""Rewrites that bring a stored graph within the rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.lower.builder import Builder
from engine.lower.legalise.functions import inline_definitions
from engine.lower.legalise.replace import by_operator, replace_nodes


def simplify(model: ir.Model) -> None:
    passes.InlinePass()(model)
    inline_definitions(model, lambda node: node.op_type == "Attention")
    if model.opset_imports.get("", 0) >= 13:
        replace_nodes(model, by_operator({"Gather": _integer_sum}))
    passes.RemoveUnusedNodesPass()(model)


def _integer_sum(build: Builder, gather: ir.Node) -> Sequence[ir.Value]:
    """The converter adds up integers as the last of a running total, since ONNX Runtime's ReduceSum rounds them."""
    scan = _made_by(gather.inputs[0], "CumSum")
    pad = scan and _made_by(scan.inputs[0], "Pad")
    if not scan or not pad or any(attribute.value for attribute in scan.attributes.values()):
        return []
    x, pads, *value = pad.inputs
    rank = np.size(_setting(pads)) // 2
    is_last = _setting(scan.inputs[1]) == _setting(gather.inputs[1]) == -1
    one_zero_before = _setting(pads) == [0] * (rank - 1) + [1] + [0] * rank and list(map(_setting, value)) in ([], [0])
    if not is_last or not one_zero_before or gather.attributes.get_int("axis", 0) not in (-1, rank - 1):
        return []
    return [build.ReduceSum(x, [-1], keepdims=0)] if pad.attributes.get_string("mode") in (None, "constant") else []


def _made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node is not None and (node.domain, node.op_type) == ("", op_type) else None


def _setting(value: ir.Value | None) -> Any:
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return tensor.numpy().tolist() if tensor is not None and tensor.size <= 64 else None
