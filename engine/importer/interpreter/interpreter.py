"""An interpreter for TorchScript graphs. Subclasses decide what an operator call does."""

from __future__ import annotations

import itertools
import re
from collections import namedtuple
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from engine.importer.interpreter import operators
from engine.importer.interpreter.builtins import BUILTINS, OVERRIDES, PROPERTIES, SYMBOLIC, ModelRaisedError
from engine.importer.ir.script import Block, Script, ScriptNode, class_name
from engine.importer.unsupported import format_location
from engine.torch_private import Op, in_dispatcher, tree_leaves

Scope = dict[int, Any]
_BUILT_IN_CLASSES = "__torch__.torch.classes."
_TWIN = re.compile(r"[._]?hacked_twin$")
_PYTHON_TYPES: dict[str, Any] = {
    "Tensor": Tensor, "int": (int, torch.SymInt), "float": (float, torch.SymFloat), "bool": (bool, torch.SymBool),
    "str": str, "NoneType": type(None), "list": list, "tuple": tuple, "Device": torch.device,
    "complex": complex, "Scalar": (int, float, complex, *SYMBOLIC), "Any": object,
}  # fmt: skip


class UnsupportedError(Exception):
    """An operator, or one use of it, cannot be converted. The message, if any, says which use."""


@dataclass(eq=False)
class Instance:
    """A module or other object. Writes to its attributes stay here, and never reach the loaded file."""

    class_name: str
    path: str
    native: Any = None
    attributes: dict[str, Any] = field(default_factory=dict)

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name


@dataclass(frozen=True)
class Origin:
    """Where in the model an operator is called."""

    op: str
    module: str
    node: ScriptNode
    caller: ScriptNode | None

    @property
    def source(self) -> str:
        """The line in the author's own code: a scripted `F.relu` is reported where it is called."""
        own = self.node.source
        outer = self.caller.source if self.caller and own.startswith("torch/") else ""
        return outer if outer and not outer.startswith("code/") else own

    @property
    def location(self) -> str:
        return format_location(self.module, self.source)

    def __str__(self) -> str:
        return f"{self.op} in {self.location}"


class Interpreter:
    """Runs the model on real tensors."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self._module = ""
        self._caller: ScriptNode | None = None
        self._constants: dict[ScriptNode, Any] = {}
        self.step = 0
        """How many nodes have been started."""

    @cached_property
    def root(self) -> Instance:
        root: Instance = self.adopt(self.script.module, "")
        return root

    def run(self, arguments: Sequence[Any]) -> Any:
        return self._call_method(self.root, self.script.method, arguments)

    def origin(self, node: ScriptNode) -> Origin:
        return Origin(node.kind, node.module or self._module, node, self._caller)

    def apply(self, node: ScriptNode, op: Op, args: list[Any]) -> Any:
        """Calls a tensor operator."""
        return operators.invoke(op, args)

    def own(self, tensor: Tensor, name: str) -> Tensor:
        """Hook for a weight, buffer or constant of the model. Returns the tensor to compute with."""
        return tensor.detach().requires_grad_(tensor.requires_grad and self.script.autograd is not None)

    def set_attribute(self, instance: Instance, name: str, value: Any) -> None:
        instance.attributes[name] = value

    def get_attribute(self, instance: Instance, name: str) -> Any:
        if name not in instance.attributes:
            instance.attributes[name] = self.adopt(instance.native.getattr(name), instance.path_of(name))
        return instance.attributes[name]

    def locate(self, path: str) -> tuple[Instance, str]:
        """The owner and the name of an attribute."""
        *owners, name = path.split(".")
        return reduce(self.get_attribute, owners, self.root), name

    def members(self, container: Instance) -> list[Any]:
        """The modules of a `ModuleList`."""
        names = itertools.takewhile(container.native.hasattr, map(str, itertools.count()))
        return [self.get_attribute(container, name) for name in names]

    def run_block(self, block: Block, arguments: Sequence[Any], scope: Scope) -> list[Any]:
        scope.update(zip(block.inputs, arguments, strict=True))
        for node in block.nodes:
            self.step += 1
            results = self.evaluate(node, [scope[value] for value in node.inputs], scope)
            scope.update(zip(node.outputs, results, strict=True))
        return [scope[value] for value in block.outputs]

    def evaluate(self, node: ScriptNode, args: list[Any], scope: Scope) -> Sequence[Any]:
        match node.kind:
            case "prim::If":
                return self.branch(node, args[0], scope)
            case "prim::Loop":
                return self.loop(node, args[0], args[1], args[2:], scope)
            case "prim::TupleUnpack" | "prim::ListUnpack":
                return list(args[0])
        result = self._single(node, args)
        return [result] if len(node.outputs) == 1 else result if node.outputs else []

    def require(self, conditions: Iterable[tuple[Any, str]]) -> None:
        """Checks the conditions that a `.pt2` file puts on its inputs, each given with its reason."""
        for holds, reason in conditions:
            if not holds:
                raise ModelRaisedError(f"the inputs do not fit the program: {reason}")

    def decide(self, node: ScriptNode, condition: Any) -> bool:
        """Whether to take a branch's first block, or to run another iteration of a loop."""
        return bool(condition)

    def branch(self, node: ScriptNode, condition: Any, scope: Scope) -> Sequence[Any]:
        return self.run_block(node.blocks[0 if self.decide(node, condition) else 1], [], scope)

    def loop(self, node: ScriptNode, limit: Any, keep_going: Any, carried: list[Any], scope: Scope) -> Sequence[Any]:
        index = 0
        while self.decide(node, keep_going & (index < limit)):
            keep_going, *carried = self.run_block(node.blocks[0], [index, *carried], scope)
            index += 1
        return carried

    def _single(self, node: ScriptNode, args: list[Any]) -> Any:
        match node.kind:
            case "prim::Constant":
                if node not in self._constants:
                    self._constants[node] = self.adopt(node.detail, f"{self._module}.constant".lstrip("."))
                return self._constants[node]
            case "prim::GetAttr":
                return self.get_attribute(args[0], node.detail)
            case "prim::SetAttr":
                return self.set_attribute(args[0], node.detail, args[1])
            case "prim::CreateObject":
                return Instance(node.detail, self._module)
            case "prim::CallMethod":
                if not isinstance(args[0], Instance):
                    raise UnsupportedError(f"{class_name(args[0])}.{node.detail} is implemented in C++")
                return self._call_method(args[0], node.detail, args[1:])
            case "prim::ModuleContainerIndex":
                container, key = args
                return self.get_attribute(container, key) if isinstance(key, str) else self.members(container)[key]
            case "prim::fork":
                return self.run_block(node.blocks[0], args, {})[0]
            case "prim::PythonOp":
                return node.detail(*args)
            case "prim::Require":
                return self.require(node.detail(*args))
            case "prim::CallFunction":
                return self._call(args[0], args[1:], self._module, self._caller or node)
            case "prim::TupleConstruct":
                return namedtuple("Fields", node.detail, rename=True)(*args) if node.detail else tuple(args)
            case "prim::isinstance":
                return any(_is_instance(args[0], name) for name in node.detail)
            case "prim::Enter":
                return self._call_method(args[0], "__enter__", [])
            case "prim::Exit":
                return self._call_method(args[0], "__exit__", [None] * 3)
        return self._operator(node, args)

    def _operator(self, node: ScriptNode, args: list[Any]) -> Any:
        op = node.op
        if node.kind in OVERRIDES:
            return OVERRIDES[node.kind](*args)
        if node.kind in PROPERTIES:
            return PROPERTIES[node.kind](*args)
        if op is not None and _TWIN.search(op.name()):  # the same operator, for index lists that hold no None
            op = operators.find(_TWIN.sub("", op.name()))
        if op is not None and in_dispatcher(op):
            if node.detail is not None:
                args = [args[0], node.detail, *args[2:]]
            return self.apply(node, op, operators.bind(op, args, {}))
        if node.kind in BUILTINS:
            return BUILTINS[node.kind](*args)
        if op is None or any(isinstance(leaf, (Tensor, Instance, *SYMBOLIC)) for leaf in tree_leaves(args)):
            raise UnsupportedError
        return operators.invoke(op, args)

    def _call_method(self, instance: Instance, name: str, args: Sequence[Any]) -> Any:
        return self._call(f"{instance.class_name}.{name}", [instance, *args], instance.path, None)

    def _call(self, function: str, args: Sequence[Any], module: str, caller: ScriptNode | None) -> Any:
        block = self.script.function(function)
        if block is None:
            raise UnsupportedError(f"{function.removeprefix('__torch__.')} is implemented in C++")
        outer = self._module, self._caller
        self._module, self._caller = module, caller
        try:
            return self.run_block(block, args, {})[0]
        finally:
            self._module, self._caller = outer

    def adopt(self, value: Any, path: str) -> Any:
        """Converts a value loaded from the file to the interpreter's representation."""
        if isinstance(value, Tensor):
            return self.own(value, path)
        if (name := class_name(value)) and not name.startswith(_BUILT_IN_CLASSES):
            return Instance(name, path, value)
        if isinstance(value, dict):
            return {key: self.adopt(item, f"{path}.{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self.adopt(item, f"{path}.{i}") for i, item in enumerate(value)]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return value


def _is_instance(value: Any, name: str) -> bool:
    if name.endswith("[]"):
        return isinstance(value, list) and all(_is_instance(item, name[:-2]) for item in value)
    if name.endswith("?"):
        return value is None or _is_instance(value, name[:-1])
    if not isinstance(value, {"": tuple, "Dict": dict}.get(name, object)):
        return False  # the types of the items are not known, but do not matter
    if name.startswith("__torch__.") and not isinstance(value, tuple):
        return isinstance(value, Instance) and value.class_name == name
    if name in _PYTHON_TYPES:
        return isinstance(value, _PYTHON_TYPES[name]) and (name != "int" or not isinstance(value, bool))
    raise UnsupportedError(f"a test for the type {name or 'tuple'}")
