"""A program's own nodes as the API's JSON, with its calls written out in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from engine.export.replay import Instance, Replay
from engine.export.script import Block, Node, Script, class_name


def list_graph(script: Script) -> dict[str, Any]:
    lister = _Lister(script)
    lister.call(f"{class_name(script.module)}.{script.method}", [lister.root, *(a.name for a in script.arguments)], "")
    return {"opset": None, "nodes": lister.nodes, "initializers": list(lister.weights.values()), "values": []}


class _Lister(Replay):
    """Its values are names, except for the modules, which it needs in order to follow their methods."""

    def __init__(self, script: Script) -> None:
        super().__init__(script)
        self.nodes: list[dict[str, Any]] = []
        self.weights: dict[str, dict[str, Any]] = {}

    def call(self, function: str, arguments: list[Any], module: str) -> list[Any] | None:
        block = self.script.function(function)
        return self._block(block, dict(zip(block.inputs, arguments, strict=True)), module) if block else None

    def _block(self, block: Block, scope: dict[int, Any], module: str) -> list[Any]:
        for node in block.nodes:
            scope.update(
                zip(node.outputs, self._node(node, [scope[i] for i in node.inputs], scope, module), strict=False)
            )
        return [scope[value] for value in block.outputs]

    def _node(self, node: Node, args: list[Any], scope: dict[int, Any], module: str) -> list[Any]:
        owner = args[0] if args and isinstance(args[0], Instance) else None
        if node.kind == "prim::GetAttr" and owner:
            value, path = self.get_attribute(owner, node.detail), owner.path_of(node.detail)
            return [value if isinstance(value, Instance) else self._weight(path, value)]
        if node.kind == "prim::Constant" and isinstance(node.detail, str) and self.script.function(node.detail):
            return [node.detail]
        if (
            node.kind == "prim::CallMethod"
            and owner
            and (results := self.call(f"{owner.class_name}.{node.detail}", args, owner.path))
        ):
            return results
        if node.kind == "prim::CallFunction" and (results := self.call(args[0], args[1:], module)):
            return results
        self.step += 1
        domain, _, op_type = node.kind.partition("::")
        name = f"{op_type}_{self.step}"
        outputs = [f"{name}_out{position or ''}" for position in range(len(node.outputs))]
        attributes: dict[str, Any] = {"value": node.detail} if isinstance(node.detail, bool | int | str) else {}
        outer = self.nodes
        for number, block in enumerate(node.blocks):
            self.nodes = []
            self._block(block, scope | {value: f"{name}_in{i}" for i, value in enumerate(block.inputs)}, module)
            attributes[f"block_{number}"] = {"nodes": self.nodes}
        self.nodes = outer
        inputs = [arg.path or "self" if isinstance(arg, Instance) else arg for arg in args]
        self.nodes.append(
            {"name": name, "op_type": node.kind, "domain": domain, "inputs": inputs, "outputs": outputs,
             "attributes": attributes, "source": {"op": node.kind, "module": node.module or module}}
        )  # fmt: skip
        return outputs

    def _weight(self, path: str, value: Any) -> str:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            self.weights[path] = {
                "name": path,
                "dtype": str(value.dtype).removeprefix("torch."),
                "shape": list(value.shape),
            }
        return path
