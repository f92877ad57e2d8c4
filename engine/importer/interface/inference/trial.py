"""Runs a model on guessed inputs, and reports how far it got and which size stopped it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.importer.interface.inference.layers import CONVOLUTION, RECURRENT, is_layer, requirements
from engine.importer.interpreter import operators
from engine.importer.interpreter.builtins import ModelRaisedError
from engine.importer.interpreter.execution_path import LoopLimits, PathRecorder
from engine.importer.interpreter.interpreter import Scope, UnsupportedError
from engine.importer.ir.script import Script, ScriptNode
from engine.torch_private import Op, tree_leaves

_WEIGHTS, _LAYERS = "weights", "layers"
"""Sources of a tensor besides the inputs, which go by position: the file's tensors, and the result of any layer."""
_MAX_ELEMENTS = 1 << 27
"""In any one result."""
_MAX_NUMBERS = 8
_READ_ONE_NUMBER = ("aten::item", "aten::Int", "aten::Float", "aten::Bool")
Sources = frozenset[int | str]


class Mismatch(NamedTuple):
    site: object
    """Identifies the comparison among trials."""
    size: int
    wanted: int


@dataclass
class Outcome:
    returned: bool = False
    is_unsupported: bool = False
    """The interpreter could not go on, so only PyTorch can tell whether the inputs fit."""
    progress: tuple[int, int] = (0, 0)
    """The distinct nodes that were reached, and the requirements that were met at the last. Loops do not add to it."""
    mismatch: Mismatch | None = None
    """The sizes that made it fail, if they are known."""
    operator: str = ""
    """The last node's kind."""
    inputs: list[int] = field(default_factory=list)
    """The inputs that the operands that it failed on come from."""
    numbers: list[int] = field(default_factory=list)
    float_dtypes: list[torch.dtype] = field(default_factory=list)
    """The sizes and integers among those operands, and their floating-point dtypes."""
    reshapes: dict[object, Mismatch] = field(default_factory=dict)
    """For each reshape that should keep the rows: their length, or their number, before and after."""
    unbatched: int = 0
    """How many operators added an axis, or took operands without a batch axis."""
    casts: dict[int, torch.dtype] = field(default_factory=dict)
    """The inputs that are cast to an integer dtype as they are."""
    anchored: set[int | str] = field(default_factory=set)
    """The inputs that reach a layer, or meet the result of one."""

    @property
    def mixed_rows(self) -> list[Mismatch]:
        return [reshape for reshape in self.reshapes.values() if reshape.size != reshape.wanted]

    def at(self, site: object) -> Mismatch | None:
        return self.mismatch if self.mismatch and self.mismatch.site == site else self.reshapes.get(site)

    def beats(self, other: Outcome) -> bool:
        ours, theirs = ((each.returned, each.progress, -len(each.mixed_rows)) for each in (self, other))
        return ours > theirs


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def sources_of(value: Any) -> Sources:
    """What the tensors in `value` were computed from."""
    return frozenset().union(*(getattr(leaf, "sources", ()) for leaf in leaves(value) if isinstance(leaf, Tensor)))


def mark(value: Any, sources: Sources) -> None:
    for leaf in leaves(value):
        if isinstance(leaf, Tensor):
            vars(leaf)["sources"] = sources | sources_of(leaf)


class Trial(PathRecorder):
    """One call. `deadline` is in CPU time.

    The `strict` inputs may not gain axes by broadcasting or, unless they are `lists`, lack a convolution's batch axis.
    """

    def __init__(self, script: Script, limits: LoopLimits, strict: Sources, lists: Sources, deadline: float) -> None:
        super().__init__(script, limits)
        self._outcome, self._strict, self._lists, self._deadline = Outcome(), strict, lists, deadline
        self._reached: set[object] = set()
        self._calls: tuple[ScriptNode, ...] = ()
        self._site: object = None
        self._met = 0
        self._compared: tuple[Mismatch | None, int] = None, 0
        """The last integers that were compared and differed, and their position if they were in lists."""
        self._arguments: list[Any] = []
        self._operands: list[Any] = []

    def attempt(self, arguments: Sequence[Any]) -> Outcome:
        outcome = self._outcome
        try:
            with self.script.attributes.holding({}), self.script.calling(arguments) as copies:
                self._arguments = tree_leaves(copies)
                for copy, original in zip(self._arguments, tree_leaves(list(arguments)), strict=True):
                    mark(copy, sources_of(original))
                self.run(copies)
            outcome.returned = True
        except UnsupportedError:
            outcome.is_unsupported = True
        except ModelRaisedError:  # as after `assert x.size(1) == 3`
            outcome.mismatch, self._met = self._compared
        except Exception:  # wrong inputs can make a model raise anything
            pass
        outcome.progress = len(self._reached), self._met
        if not outcome.returned:
            operands = list(leaves(self._operands))
            tensors = [each for each in operands if isinstance(each, Tensor) and not each.is_nested]
            numbers = [*(size for tensor in tensors for size in tensor.shape), *operands]
            outcome.inputs = sorted(source for source in sources_of(operands) if isinstance(source, int))
            outcome.numbers = list(dict.fromkeys(n for n in numbers if type(n) is int and n > 0))[:_MAX_NUMBERS]
            outcome.float_dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
        return outcome

    def own(self, tensor: Tensor, name: str) -> Tensor:
        mark(owned := tensor.detach(), frozenset([_WEIGHTS]))
        return owned

    def evaluate(self, node: ScriptNode, args: list[Any], scope: Scope) -> Sequence[Any]:
        if time.thread_time() > self._deadline:
            raise TimeoutError
        self._site, self._met, self._operands = (self.origin(node).module, self._calls, node), 0, args
        self._reached.add(self._site)
        self._outcome.operator = node.kind
        if node.kind in _READ_ONE_NUMBER and isinstance(args[0], Tensor) and args[0].numel() != 1:
            raise ValueError  # as PyTorch does, where the interpreter would read the first
        outer = self._calls
        if node.kind in ("prim::CallMethod", "prim::CallFunction"):
            self._calls = (*outer, node)
        results, self._calls = super().evaluate(node, args, scope), outer
        if node.kind in ("aten::eq", "aten::ne"):
            self._note_comparison(*args[:2])
        elif node.kind == "aten::to" and any(args[0] is argument for argument in self._arguments):
            self._note_cast(args[0], results[0].dtype)
        if node.op and any(isinstance(arg, Tensor) for arg in args) and not isinstance(args[0], list | dict):
            mark(results, sources_of(args))  # for the operators that do not go through `apply`
        return results

    def _note_comparison(self, first: Any, second: Any) -> None:
        for index, (a, b) in enumerate(zip(leaves(first), leaves(second), strict=False)):
            if type(a) is type(b) is int and a != b:
                self._compared = Mismatch((self._site, index), a, b), index
                return

    def _note_cast(self, tensor: Tensor, dtype: torch.dtype) -> None:
        if tensor.is_floating_point() and dtype in (torch.int32, torch.int64):
            self._outcome.casts |= {source: dtype for source in sources_of(tensor) if isinstance(source, int)}

    def apply(self, node: ScriptNode, op: Op, args: list[Any]) -> Any:
        name, sources = operators.base_name(op).partition("::")[2], sources_of(args)
        if any(isinstance(source, int) for source in sources):
            self._check(name, dict(zip((parameter.name for parameter in operators.parameters(op)), args, strict=True)))
            if is_layer(name) and any(map(_is_weight, leaves(args))):
                sources |= {_LAYERS}
        try:
            result = super().apply(node, op, args)
        except RuntimeError:
            self._outcome.mismatch = self._explain(op, name, args)
            raise
        if any(isinstance(leaf, Tensor) and leaf.numel() > _MAX_ELEMENTS for leaf in leaves(result)):
            raise MemoryError
        if _LAYERS in sources:
            self._outcome.anchored |= sources
        mark(result, sources)
        return result

    def _check(self, name: str, named: dict[str, Any]) -> None:
        """Raises if a layer's operands do not fit it, and notes the signs of inputs that fit only by chance."""
        outcome, args = self._outcome, list(named.values())
        for tensor, sizes, rank in requirements(name, named):
            may_lack_batch = rank and CONVOLUTION.match(name) and not sources_of(tensor) & self._strict - self._lists
            if rank and tensor.ndim not in (rank, rank - bool(may_lack_batch)):
                self._operands = [tensor]
                raise ValueError
            for axis, wanted in sizes.items():
                self._met += 1
                if tensor.shape[axis] != wanted:
                    outcome.mismatch = Mismatch((self._site, self._met), tensor.shape[axis], wanted)
                    raise ValueError
            self._met += 1
        if name in ("add", "sub", "mul", "div") and all(isinstance(arg, Tensor) for arg in args[:2]):
            small, large = sorted(args[:2], key=Tensor.numel)
            if sources_of(large) & self._strict and 0 < large.ndim < small.ndim:
                raise ValueError  # it would run, but only by broadcasting an input that lacks an axis
        ranks = [arg.ndim for arg in args if isinstance(arg, Tensor) and not _is_weight(arg)]
        is_attention = name in ("matmul", "scaled_dot_product_attention") and ranks[:2] == [2, 2]
        outcome.unbatched += name == "unsqueeze" or is_attention or (name.startswith("linear") and ranks[:1] == [1])
        outcome.unbatched += bool(RECURRENT.match(name)) and 1 in args[0].shape[:2]
        if name in ("view", "reshape") and isinstance(args[1], list) and -1 in args[1] and args[0].ndim > 1:
            self._note_reshape(args[0].shape, args[1])

    def _note_reshape(self, shape: Sequence[int], target: Sequence[int]) -> None:
        if target[0] == 1 and len(target) > 1:
            self._outcome.reshapes.setdefault(self._site, Mismatch(self._site, shape[0], 1))
        elif target[0] == -1 and (row := math.prod(target[1:])) not in (1, shape[-1]):
            self._outcome.reshapes.setdefault(self._site, Mismatch(self._site, math.prod(shape[1:]), row))

    def _explain(self, op: Op, name: str, args: list[Any]) -> Mismatch | None:
        """Finds the sizes that a failed reshape, concatenation or broadcast needed to be equal."""
        tensors = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
        if name in ("view", "reshape") and isinstance(args[1], list) and -1 not in args[1]:
            batch = args[1][0] if args[1] and args[0].shape[:1] == (args[1][0],) else 1
            return Mismatch(self._site, args[0].numel() // max(batch, 1), math.prod(args[1]) // max(batch, 1))
        if name in ("view", "reshape"):
            return self._outcome.reshapes.get(self._site)
        is_joined = name in ("cat", "stack")
        if not is_joined and torch.Tag.pointwise not in op.tags and not name.startswith(("masked_fill", "copy_")):
            return None
        if is_joined and len({tensor.ndim for tensor in tensors}) > 1:
            return None
        for axis in range(-1, -1 - max((tensor.ndim for tensor in tensors), default=0), -1):
            self._met += 1
            sizes = [t.shape[axis] for t in tensors if t.ndim >= -axis and (is_joined or t.shape[axis] != 1)]
            if len(set(sizes)) > 1 and not (name == "cat" and (axis - args[1]) % tensors[0].ndim == 0):
                return Mismatch((self._site, axis), sizes[0], next(size for size in sizes if size != sizes[0]))
        return None


def _is_weight(value: Any) -> bool:
    return isinstance(value, torch.ScriptObject) or (sources_of(value) == {_WEIGHTS} and value.ndim > 0)
