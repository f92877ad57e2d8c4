"""A TorchScript file, with its graphs copied into plain Python structures."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from engine.errors import Code, GraphferryError, excerpt
from engine.importer.interface.outputs import with_fields
from engine.importer.interpreter import operators
from engine.importer.ir.arguments import Argument, Type
from engine.importer.ir.attributes import Attributes
from engine.importer.ir.script import Block, Script, ScriptNode, class_name, user_source_line
from engine.importer.torchscript.archive import CLASS_FIELDS
from engine.importer.torchscript.autograd import find_autograd
from engine.importer.torchscript.compat.missing import is_always_reached
from engine.importer.torchscript.loading import load, missing_operators
from engine.importer.torchscript.traced_inputs import recorded_inputs
from engine.torch_private import children_of, unfused

_FRAME = re.compile(r'^(?:\s*File "(.+)", line (\d+)|(.+)\((\d+)\): \S+)$', re.MULTILINE)
_SERIALISED = re.compile(r'File "(code/.+)", line (\d+)')
_WITH_NUMBERS = ("aten::add", "aten::sub", "aten::mul", "aten::div")
_KINDS = {"Int": "int", "SymInt": "int", "Float": "float", "Number": "float", "Bool": "bool", "String": "str"}


class _NativeNode(ScriptNode):
    @cached_property
    def is_unpacked(self) -> bool:
        return any(use.user.kind() == "prim::ListUnpack" for use in self.native.output().uses())

    @cached_property
    def source(self) -> str:
        text = self.native.sourceRange()
        frames = [(m[1] or m[3], m[2] or m[4]) for m in _FRAME.finditer(text)]
        line = user_source_line([frame for frame in frames if frame[1] != "0"])
        return line or next((":".join(frame) for frame in _SERIALISED.findall(text)), "")  # the archive's own code


class TorchScript(Script):
    def __init__(self, path: Path, method: str | None = None, device: str = "cpu") -> None:
        self.method = method or "forward"
        self.module, self._unit, lacking = load(path, device)
        if not self.module._has_method(self.method):
            methods = ", ".join(self.module._method_names())
            remedy = f"Choose one with the field 'method': {methods}." if methods else "Save a module that has one."
            code = Code.BAD_REQUEST if method else Code.INVALID_MODEL
            raise GraphferryError(code, f"The model has no method {excerpt(self.method)}. {remedy}")
        if lacking:
            self.missing_error = missing_operators(lacking)
            if is_always_reached(self._unit, f"{class_name(self.module)}.{self.method}"):
                raise self.missing_error
        self._entry = self.module._get_method(self.method)
        self._functions = {function.qualified_name: function for function in self._unit.get_functions()}
        self._blocks: dict[str, Block] = {}
        self.arguments = self._read_arguments(path)
        self.result_type = _type(self._entry.schema.returns[0].type)
        self.has_loops = bool(self._nodes("prim::Loop"))
        self.has_forks = bool(self._nodes("prim::fork"))
        used: dict[str, dict[str, None]] = defaultdict(dict)
        for node in (*self._nodes("prim::GetAttr"), *(assignments := self._nodes("prim::SetAttr"))):
            used[node.inputsAt(0).type().annotation_str][node.s("name")] = None
        self.attributes = Attributes(
            self.module,
            lambda value: used[name] | _submodules(value) if (name := class_name(value)) else None,
            {node.s("name") for node in assignments},
            lambda: load(path, device).module,
            untracked_writes=bool(self._nodes("prim::data")),
        )
        self.autograd = find_autograd(self, self._functions)

    def _nodes(self, kind: str) -> list[Any]:
        return [node for function in self._functions.values() for node in function.graph.findAllNodes(kind)]

    def _read_arguments(self, path: Path) -> list[Argument]:
        declared = self._entry.schema.arguments[1:]
        recorded = recorded_inputs(path, self.method)
        return [
            Argument(entry.name, _type(entry.type), entry.has_default_value(), entry.default_value, value)
            for entry, value in zip(declared, [*recorded, *[None] * len(declared)], strict=False)
        ]

    def call(self, arguments: Sequence[Any]) -> Any:
        with unfused():
            return with_fields(self._entry(*arguments))

    def function(self, qualified_name: str) -> Block | None:
        if qualified_name not in self._blocks and qualified_name in self._functions:
            graph = self._functions[qualified_name].graph
            self._blocks[qualified_name] = _copy_block(graph)
        return self._blocks.get(qualified_name)


def _submodules(value: Any) -> dict[str, None]:
    """The names of all submodules, since code that indexes a `ModuleList` does not name them."""
    return {name: None for name, _ in children_of(value).items()} if isinstance(value, torch.ScriptModule) else {}


def _type(native: Any) -> Type:
    kind = native.kind().removesuffix("Type")
    if kind == "Class" and (fields := CLASS_FIELDS.get(native.annotation_str)):
        return Type(kind, native.annotation_str, tuple(map(_type, native.containedTypes())), fields)
    if kind == "Union":
        members = tuple(member for member in map(_type, native.containedTypes()) if member.kind != "None")
        union = Type(kind, native.annotation_str, members)
        return Type("Optional", union.text, (union,)) if len(members) < len(native.containedTypes()) else union
    parts = tuple(map(_type, native.containedTypes())) if kind in ("Optional", "List", "Tuple", "Dict") else ()
    return Type(_KINDS.get(kind, kind), native.annotation_str, parts, tuple(_field_names(native) or ()))


def _field_names(native: Any) -> list[str] | None:
    named = re.match(r"[\w.]*NamedTuple\((.*)\)$", native.str(), re.DOTALL)
    return re.findall(r"(\w+) : ", _outermost(named[1])) if named else None


def _copy_block(block: Any) -> Block:
    nodes = [_copy_node(node) for node in block.nodes()]
    return Block([value.unique() for value in block.inputs()], nodes, [value.unique() for value in block.outputs()])


def _has_traced_number(node: Any) -> bool:
    """Tracing stores the 2 of `x * 2` as a tensor. PyTorch's executor makes it a number again, which affects dtypes."""
    if node.kind() not in _WITH_NUMBERS or ".Tensor(" not in node.schema():
        return False
    other = node.inputsAt(1)
    value = other.toIValue() if other.node().kind() == "prim::Constant" else None
    return isinstance(value, torch.Tensor) and not value.ndim


def _copy_node(node: Any) -> ScriptNode:
    schema = node.schema()
    return _NativeNode(
        kind=node.kind(),
        inputs=[value.unique() for value in node.inputs()],
        outputs=[value.unique() for value in node.outputs()],
        blocks=[
            _copy_block(block) for block in ([node.g("Subgraph")] if node.kind() == "prim::fork" else node.blocks())
        ],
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
            return _field_names(node.output().type())
        case "prim::unchecked_cast":
            return node.output().type().kind() in ("OptionalType", "UnionType", "NoneType", "AnyType")
        case "prim::isinstance":
            tested = re.search(r"types=\[(.*)\]\]\(", str(node))
            return _outermost(tested[1]).split(", ") if tested else []
    return None


def _outermost(text: str) -> str:
    """`text` with all parenthesised parts removed."""
    while (shorter := re.sub(r"\([^()]*\)", "", text)) != text:
        text = shorter
    return text
