"""Lists a program's nodes in the API's JSON format, with calls inlined."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from engine.importer.interpreter.interpreter import Instance
from engine.importer.interpreter.visitor import Visitor
from engine.importer.ir.script import Script, ScriptNode
from engine.tensors.torch_arrays import dtype_name


def list_graph(script: Script) -> dict[str, Any]:
    lister = _Lister(script)
    lister.walk([argument.name for argument in script.arguments])
    return {"opset": None, "nodes": lister.nodes, "initializers": list(lister.weights.values()), "values": []}


class _Lister(Visitor):
    """Represents a value by its name."""

    def __init__(self, script: Script) -> None:
        super().__init__(script)
        self.nodes: list[dict[str, Any]] = []
        self.weights: dict[str, dict[str, Any]] = {}
        self._numbers = itertools.count(1)

    def attribute(self, path: str, value: Any) -> Any:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            self.weights[path] = {"name": path, "dtype": dtype_name(value.dtype), "shape": list(value.shape)}
        return path

    def visit(self, node: ScriptNode, args: list[Any], scope: dict[int, Any], module: str) -> list[Any]:
        domain, _, stem = node.kind.partition("::")
        name = f"{stem}_{next(self._numbers)}"
        outputs = [f"{name}_out{position or ''}" for position in range(len(node.outputs))]
        attributes: dict[str, Any] = {"value": node.detail} if isinstance(node.detail, bool | int | str) else {}
        outer = self.nodes
        for number, block in enumerate(node.blocks):
            self.nodes = []
            self.block(block, [f"{name}_in{i}" for i in range(len(block.inputs))], scope, module)
            attributes[f"block_{number}"] = {"nodes": self.nodes}
        self.nodes = outer
        inputs = [arg.path or "self" if isinstance(arg, Instance) else arg for arg in args]
        self.nodes.append(
            {"name": name, "op_type": node.kind, "domain": domain, "inputs": inputs, "outputs": outputs,
             "attributes": attributes, "source": {"op": node.kind, "module": node.module or module}}
        )  # fmt: skip
        return outputs
