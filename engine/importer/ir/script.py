"""The intermediate representation of a PyTorch program: nodes, blocks, and the `Script` that holds them."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from engine.errors import GraphferryError
from engine.importer.ir.arguments import Argument, Type
from engine.importer.ir.attributes import Attributes, Record, cloned
from engine.importer.ir.autograd import AutogradUse
from engine.importer.unsupported import NOT_AVAILABLE
from engine.torch_private import Op, in_dispatcher

_INSIDE_TORCH = re.compile(r"(^|/)torch/")


@dataclass(eq=False)
class ScriptNode:
    kind: str
    inputs: list[int]
    outputs: list[int]
    blocks: list[Block]
    op: Op | None
    detail: Any
    """Depends on `kind`: a constant, a member's name, a named tuple's fields, the types to test for, a numeric second
    operand, a function to call, or whether a cast accepts None.
    """
    native: Any = None
    module: str = ""
    """The path of its module, in a graph whose module calls have been inlined."""
    line: str = ""

    @property
    def is_unpacked(self) -> bool:
        """Whether its result is a list that is immediately unpacked, which fixes its length."""
        return True

    @property
    def source(self) -> str:
        """`file:line` in the code that the model was made from."""
        return self.line


def user_source_line(frames: Sequence[tuple[str, str]]) -> str:
    """Formats the innermost (file, line) frame outside PyTorch, or else the innermost. `frames` starts innermost."""
    frames = [(file.replace("\\", "/"), line) for file, line in frames]
    if not frames:
        return ""
    file, line = next((frame for frame in frames if not _INSIDE_TORCH.search(frame[0])), frames[0])
    return f"{file.rpartition('-packages/')[2] if '-packages/' in file else file.rpartition('/')[2]}:{line}"


@dataclass(eq=False)
class Block:
    inputs: list[int]
    nodes: list[ScriptNode]
    outputs: list[int]

    @cached_property
    def always_raises(self) -> bool:
        return any(
            node.kind == "prim::RaiseException"
            or (node.kind == "prim::If" and all(block.always_raises for block in node.blocks))
            for node in self.nodes
        )

    @cached_property
    def computes(self) -> bool:
        """Whether it calls a function or a tensor operator, rather than only selecting values or computing numbers."""
        return any(node.kind.startswith("prim::Call") or (node.op and in_dispatcher(node.op)) for node in self.nodes)


class Module:
    """Holds tensors as a TorchScript module does, for a file that has no modules of its own."""

    CLASS_NAME = "Module"

    def __init__(self) -> None:
        self.members: dict[str, Any] = {}
        self.getattr, self.setattr = self.members.__getitem__, self.members.__setitem__


def class_name(native: Any) -> str | None:
    """The qualified class name of a module or other TorchScript object; None for any other value."""
    if isinstance(native, torch.ScriptObject):
        return str(native._type().qualified_name())
    if isinstance(native, Record):
        return native.qualified_name
    return Module.CLASS_NAME if isinstance(native, Module) else None


class Script(ABC):
    """One method of a file's top module, and everything that it calls."""

    module: Any
    method: str
    arguments: list[Argument]
    result_type: Type | None = None
    attributes: Attributes
    has_loops: bool
    """Whether some input might make it run for ever."""
    has_forks: bool = False
    """Whether it uses PyTorch's inter-op threads, which a forked process lacks."""
    autograd: AutogradUse | None = None
    """Set if it computes gradients itself."""
    missing_error: GraphferryError | None = None
    """Names the operators that some branch calls and this PyTorch lacks."""
    _reached_missing = False

    @contextmanager
    def calling(self, arguments: Sequence[Any]) -> Iterator[list[Any]]:
        """Yields copies of the arguments for one call. Grad mode is on only for a model that uses autograd."""
        copies = cloned(list(arguments))
        with self.autograd.enabled(copies, self.attributes.tensors) if self.autograd else torch.no_grad():
            yield copies

    def run(self, arguments: Sequence[Any]) -> Any:
        """Runs it in PyTorch, on copies of the arguments. Call it inside `attributes.holding`, to undo its changes."""
        try:
            with self.calling(arguments) as copies:
                return cloned(self.call(copies))  # a result may be an attribute, which is later restored
        except Exception as error:
            self._reached_missing |= NOT_AVAILABLE in str(error)
            raise

    @contextmanager
    def blaming_missing_operators(self) -> Iterator[None]:
        """Reports a failure as `missing_error` if a run has reached one of those operators."""
        try:
            yield
        except GraphferryError as error:
            raise (self._reached_missing and self.missing_error) or error from None

    @abstractmethod
    def call(self, arguments: Sequence[Any]) -> Any:
        """Like `run`, but without copying the tensors or disabling autograd."""

    @abstractmethod
    def function(self, qualified_name: str) -> Block | None:
        """The body of a function or method that a node calls. None if it is implemented in C++."""
