"""A TorchScript file, with its graphs copied into plain Python structures."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from engine.errors import Code, GraphferryError
from engine.export import operators
from engine.export.loading import load
from engine.torch_private import Op, unfused

_FRAME = re.compile(r'^(?:\s*File "(.+)", line (\d+)|(.+)\((\d+)\): \S+)$', re.MULTILINE)
_SERIALISED = re.compile(r'File "(code/.+)", line (\d+)')
_WITH_NUMBERS = ("aten::add", "aten::sub", "aten::mul", "aten::div")
_INSIDE_TORCH = re.compile(r"(^|/)torch/")


@dataclass(eq=False)
class Node:
    kind: str
    inputs: list[int]
    outputs: list[int]
    blocks: list[Block]
    op: Op | None
    detail: Any
    """A constant, an attribute's or method's name, a named tuple's fields, types to test for, or a second operand."""
    native: Any

    @cached_property
    def source(self) -> str:
        """`file:line` in the code that the model was made from, preferring the author's own to PyTorch's."""
        text = self.native.sourceRange()
        frames = [((m[1] or m[3]).replace("\\", "/"), m[2] or m[4]) for m in _FRAME.finditer(text)]
        frames = [frame for frame in frames if frame[1] != "0"]
        if not frames:  # only the code inside the archive is left
            return next((":".join(frame) for frame in _SERIALISED.findall(text)), "")
        file, line = next((frame for frame in frames if not _INSIDE_TORCH.search(frame[0])), frames[0])
        return f"{file.rpartition('-packages/')[2] if '-packages/' in file else file.rpartition('/')[2]}:{line}"


@dataclass(eq=False)
class Block:
    inputs: list[int]
    nodes: list[Node]
    outputs: list[int]

    @cached_property
    def always_raises(self) -> bool:
        return any(
            node.kind == "prim::RaiseException"
            or (node.kind == "prim::If" and all(block.always_raises for block in node.blocks))
            for node in self.nodes
        )


@dataclass(frozen=True)
class Argument:
    """One argument of `forward`. `dtype` and `shape` are known where the file recorded its trace."""

    name: str
    type: str
    has_default: bool
    default: Any
    dtype: torch.dtype | None
    shape: tuple[int, ...] | None

    @property
    def is_tensor(self) -> bool:
        return self.type in ("Tensor", "Optional[Tensor]")


class Script:
    def __init__(self, path: Path) -> None:
        self.module, self._unit = load(path)
        if not self.module._has_method("forward"):
            methods = ", ".join(self.module._method_names()) or "none"
            raise GraphferryError(
                Code.INVALID_MODEL,
                f"The model has no forward method (its methods: {methods}). "
                "Wrap the call that you want in a module's forward, and save that.",
            )
        self._forward = self.module._get_method("forward")
        self._functions = {function.qualified_name: function for function in self._unit.get_functions()}
        self._blocks: dict[str, Block] = {}

    @cached_property
    def arguments(self) -> list[Argument]:
        arguments = []
        values = list(self._forward.graph.inputs())[1:]
        for declared, value in zip(self._forward.schema.arguments[1:], values, strict=True):
            traced = value.type()
            shape = traced.sizes() if traced.kind() == "TensorType" else None
            dtype = None if shape is None else traced.dtype()
            arguments.append(
                Argument(
                    declared.name, declared.type.annotation_str, declared.has_default_value(), declared.default_value,
                    dtype, None if shape is None else tuple(shape),
                )
            )  # fmt: skip
        return arguments

    def run(self, arguments: Sequence[Any]) -> Any:
        """PyTorch's own answer, as the first call after `torch.jit.load` gives it."""
        copies = [value.clone() if isinstance(value, torch.Tensor) else value for value in arguments]
        with torch.no_grad(), unfused():
            return self._forward(*copies)

    def function(self, qualified_name: str) -> Block | None:
        if qualified_name not in self._blocks and qualified_name in self._functions:
            graph = self._functions[qualified_name].graph
            self._blocks[qualified_name] = _copy_block(graph)
        return self._blocks.get(qualified_name)


def class_name(native: Any) -> str | None:
    """The qualified class name of a module or other TorchScript object; None for any other value."""
    if isinstance(native, torch.ScriptObject):
        return str(native._type().qualified_name())
    return None


def _copy_block(block: Any) -> Block:
    nodes = [_copy_node(node) for node in block.nodes()]
    return Block([value.unique() for value in block.inputs()], nodes, [value.unique() for value in block.outputs()])


def _has_traced_number(node: Any) -> bool:
    """Tracing stores the 2 of `x * 2` as a tensor. PyTorch's executor makes it a number again, which decides dtypes."""
    if node.kind() not in _WITH_NUMBERS or ".Tensor(" not in node.schema():
        return False
    other = node.inputsAt(1)
    return (
        other.node().kind() == "prim::Constant"
        and isinstance(value := other.toIValue(), torch.Tensor)
        and not value.ndim
    )


def _copy_node(node: Any) -> Node:
    schema = node.schema()
    return Node(
        kind=node.kind(),
        inputs=[value.unique() for value in node.inputs()],
        outputs=[value.unique() for value in node.outputs()],
        blocks=[_copy_block(block) for block in node.blocks()],
        op=None if schema == "(no schema)" else operators.find(schema.partition("(")[0]),
        detail=_detail(node),
        native=node,
    )


def _detail(node: Any) -> Any:
    if _has_traced_number(node):
        return node.inputsAt(1).toIValue().item()
    match node.kind():
        case "prim::Constant" if node.output().type().kind() == "FunctionType":
            return node.output().type().annotation_str
        case "prim::Constant":
            return node.output().toIValue()
        case "prim::GetAttr" | "prim::SetAttr" | "prim::CallMethod":
            return node.s("name")
        case "prim::CreateObject":
            return node.output().type().qualified_name()
        case "prim::TupleConstruct":
            named = re.match(r".*NamedTuple\((.*)\)$", node.output().type().str(), re.DOTALL)
            return re.findall(r"(\w+) : ", _outermost(named[1])) if named else None
        case "prim::isinstance":
            tested = re.search(r"types=\[(.*)\]\]\(", str(node))
            return _outermost(tested[1]).split(", ") if tested else []
    return None


def _outermost(text: str) -> str:
    """`text` without what its parentheses hold."""
    while (shorter := re.sub(r"\([^()]*\)", "", text)) != text:
        text = shorter
    return text
