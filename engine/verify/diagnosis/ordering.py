"""Runs PyTorch with equal values sorted by position, which is one of the orders that it allows, and that of ONNX."""

from __future__ import annotations

from typing import Any

import torch

from engine.importer.interpreter import operators
from engine.importer.interpreter.execution_path import ORDERINGS, PathRecorder
from engine.importer.ir.script import ScriptNode
from engine.torch_private import Op


class StableOrderInterpreter(PathRecorder):
    def apply(self, node: ScriptNode, op: Op, args: list[Any]) -> Any:
        result = super().apply(node, op, args)
        named = {parameter.name: arg for parameter, arg in zip(operators.parameters(op), args, strict=True)}
        if node.kind not in ORDERINGS or operators.shares_memory(op) or not args[0].ndim:
            return result
        dim, descending = named["dim"], bool(named.get("largest", named.get("descending")))
        values, indices = torch.sort(args[0], stable=True, dim=dim, descending=descending)
        if "k" in named:
            return values.narrow(dim, 0, named["k"]).contiguous(), indices.narrow(dim, 0, named["k"]).contiguous()
        return indices if node.kind == "aten::argsort" else (values, indices)
