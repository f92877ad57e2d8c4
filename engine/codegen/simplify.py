"""Rewrites that bring a stored graph within the rules."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.passes.legalise.functions import inline_definitions


def simplify(model: ir.Model) -> None:
    passes.InlinePass()(model)
    inline_definitions(model, lambda node: node.op_type == "Attention")
    passes.RemoveUnusedNodesPass()(model)
