"""Extends the lowering interpreter to input-dependent control flow, which becomes `If`, `Loop` and sequences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.importer.interpreter import operators
from engine.importer.interpreter.builtins import SYMBOLIC, UNSET, ModelRaisedError, PartialText
from engine.importer.interpreter.interpreter import Instance, Origin, Scope, UnsupportedError
from engine.importer.ir.script import Block, Script, ScriptNode
from engine.lower.control_flow import dicts, items, lists, splits
from engine.lower.control_flow.branches import collapsed, for_each_option, map_options, trace_if
from engine.lower.control_flow.loops import NO_TRIP_LIMIT, trace_loop
from engine.lower.control_flow.values import ABSENT, Choice, Unknown, dynamic_list_of, narrowed
from engine.lower.interpreter import CHANGES_A_CONTAINER, LoweringInterpreter, inspected
from engine.lower.options import LoweringOptions
from engine.lower.rules import script_scalars
from engine.lower.rules.helpers import is_static, known, likely, per_axis
from engine.lower.symbolic.sizes import maybe_static
from engine.lower.tracing.aliasing import binding_of
from engine.lower.tracing.tracer import Tracer, current
from engine.torch_private import expression, hint

_MAX_UNROLLED_NODES, _MAX_UNROLLED_ITERATIONS = 1000, 10_000
"""A loop with a static trip count is unrolled, which keeps all sizes known, until it exceeds either limit."""
_SPLITS = ("aten::unbind", "aten::chunk", "aten::split", "aten::split_with_sizes", "prim::tolist")


class ControlFlowInterpreter(LoweringInterpreter):
    def __init__(self, script: Script, tracer: Tracer, options: LoweringOptions) -> None:
        super().__init__(script, tracer, options.changed_constants)
        self.branches: dict[tuple[ScriptNode, bool], Origin] = {}
        """The branches and loop bodies that only some inputs reach."""
        self.specialisable: set[ScriptNode] = set()
        """The nodes that could be specialised to the example instead of being converted as dynamic control flow."""
        self.suspects: set[ScriptNode] = set()
        """The specialisable nodes that are, or enclose, something unsupported."""
        self.follows_example = True
        """Whether every input takes the same execution path."""
        self._specialised = options.specialised
        self._open: list[ScriptNode] = []

    def note_unsupported(self, origin: Origin, error: Exception) -> None:
        super().note_unsupported(origin, error)
        self.suspects.update(self._open[-1:] or {origin.node} & self.specialisable)

    def compute(self, node: ScriptNode, args: list[Any], scope: Scope) -> Sequence[Any]:
        args = list(map(narrowed, args))
        for position, index, value in inspected(node, args):
            if isinstance(value, Choice):
                results = map_options(value, partial(self._with_option, node, args, scope, (position, index)))
                in_place = position == 0 and index is None and node.op and operators.parameters(node.op)[0].written
                return [value] if in_place and node.kind.endswith("_") else results
            if value is UNSET:
                raise ModelRaisedError(self.tracer.locate("a variable has no value"))
            if isinstance(value, list | dict | Instance):
                self.tracer.mutations.check(items.container_of(value))
        if node.kind not in CHANGES_A_CONTAINER and node.kind != "prim::SetAttr":
            return self._convert(node, args, scope)
        with items.writing(args[0], lists.write_back):
            return self._convert(node, args, scope)

    def _convert(self, node: ScriptNode, args: list[Any], scope: Scope) -> Sequence[Any]:
        """Evaluates a node that inspects no `Choice`."""
        if (key := dicts.uncertain_key(node.kind, args)) is not ABSENT:
            cases = contents if isinstance(contents := args[0][key], Choice) else Choice(0, [contents])
            return for_each_option(
                cases, lambda item: self.evaluate(node, [dicts.with_item(args[0], key, item), *args[1:]], scope)
            )
        if (result := dicts.by_symbolic_key(node.kind, args)) is not NotImplemented:
            return [result] * len(node.outputs)
        if node.kind in ("aten::eq", "aten::ne") and any(isinstance(arg, PartialText) for arg in args):
            same = dicts.same_key(*map(dicts.as_key, args))
            return [same if node.kind == "aten::eq" else torch.sym_not(same)]
        if node.kind in ("aten::__is__", "aten::__isnot__") and _may_be_the_same(*args):
            raise UnsupportedError("which tensor it is depends on a branch or loop")
        if (result := self._on_lists(node, args)) is not NotImplemented:
            return [result] if len(node.outputs) == 1 and node.kind != "prim::ListUnpack" else result or []
        if node.kind == "aten::squeeze" and node not in self._specialised and (test := _rank_test(*args)) is not None:
            self.specialisable.add(node)
            self.follows_example = False
            again = partial(self.evaluate, node, args, scope)
            return trace_if(test, again, again)
        if node.kind == "prim::unchecked_cast" and isinstance(args[0], Choice) and not node.detail:
            return [Choice(args[0].tag, [UNSET if option is None else option for option in args[0].options])]
        if script_scalars.are_symbolic_numbers(args) and node.op is not None:
            if script_scalars.needs_tensors(node, args):
                return [script_scalars.through_tensors(node, args)]
            if node not in self._specialised and script_scalars.differs_when_empty(node, args):
                self.specialisable.add(node)
                args = list(map(script_scalars.as_opaque, args))
            if node.kind == "aten::Int" and isinstance(args[0], torch.SymFloat) and hint(args[0]) is None:
                return [script_scalars.as_opaque(torch.sym_int(args[0]))]  # keeps the sizes made of it short
        return super().compute(node, args, scope)

    def _with_option(
        self, node: ScriptNode, args: list[Any], scope: Scope, where: tuple[int, int | None], option: Any
    ) -> Sequence[Any]:
        if node.kind == "prim::If" and isinstance(option, bool):
            return self._run_body(node, option, node.blocks[not option], [], scope)
        position, index = where
        args = list(args)
        args[position] = option if index is None else [*args[position][:index], option, *args[position][index + 1 :]]
        may_be_rejected, self.may_be_rejected = self.may_be_rejected, node.op is not None
        try:
            return self.evaluate(node, args, scope)
        finally:
            self.may_be_rejected = may_be_rejected

    def _on_lists(self, node: ScriptNode, args: list[Any]) -> Any:
        """Converts a dynamic list operation. Otherwise makes any dynamic `args` static and returns `NotImplemented`."""
        kind = node.kind
        if (pieces := self._pieces(node, args)) is not None:
            return pieces
        if kind == "prim::ModuleContainerIndex" and not is_static(args[1]):
            return lists.item_at(self.members(args[0]), args[1])
        varying = [i for i, index, value in inspected(node, args) if index is None and dynamic_list_of(value)]
        if kind in lists.LIST_OPERATORS and any(isinstance(arg, list | tuple) for arg in args[:2]):
            is_indexed = kind in lists.INDEXED and not isinstance(args[0], dict | Tensor)
            numbers = args[: 2 if kind in CHANGES_A_CONTAINER else None] if is_indexed else []
            if 0 in varying or (varying and kind in lists.JOINING) or not is_static(*numbers):
                return lists.LIST_OPERATORS[kind](*args)
        if varying and kind == "prim::ListUnpack":
            return lists.as_static_list(args[0], len(node.outputs))
        takes_any_list = kind in ("aten::__is__", "aten::__isnot__", "aten::format", "aten::clear")
        for position in () if takes_any_list else varying:
            static = lists.as_static_list(args[position])
            self.tracer.mutations.replace(self.tracer.mutations.container(args[position]))
            args[position][:] = static
        return NotImplemented

    def _pieces(self, node: ScriptNode, args: list[Any]) -> list[Any] | None:
        """Converts an operator that splits a tensor into a dynamic number of pieces. None for any other call."""
        if node.kind not in _SPLITS or node in self._specialised or node.is_unpacked or not _is_real(args[0]):
            return None
        call: list[Any] = [node.kind, *args]
        match call:
            case "prim::tolist", x, *_ if x.ndim == 1 and not is_static(x.shape[0]):
                pieces = lists.numbers_of(x)
            case "aten::unbind", x, dim if not is_static(x.shape[dim]):
                pieces = splits.rows(x, dim)
            case "aten::split" | "aten::split_with_sizes", x, list(sizes), dim if dynamic_list_of(sizes):
                pieces = splits.sections(x, sizes, dim)
            case "aten::split", x, size, dim if not isinstance(size, list) and not is_static(-(-x.shape[dim] // size)):
                pieces = splits.chunks(x, size, dim)
            case "aten::chunk", x, count, dim if not is_static(x.shape[dim]):
                pieces = splits.chunks(x, torch.sym_max(1, (x.shape[dim] + count - 1) // count), dim)
            case _:
                return None
        self.specialisable.add(node)
        self.follows_example = False
        return pieces

    @contextmanager
    def _dynamic(self, node: ScriptNode, *numbers: Any) -> Iterator[None]:
        is_specialisable = all(hint(number) is not None for number in numbers)
        if is_specialisable:
            self.specialisable.add(node)
            self._open.append(node)
        try:
            yield
        finally:
            if is_specialisable:
                self._open.pop()

    def _run_body(
        self, node: ScriptNode, taken: bool, block: Block, arguments: Sequence[Any], scope: Scope
    ) -> list[Any]:
        noted, origin = len(self.unsupported), self.origin(node)
        try:
            results = self.run_block(block, arguments, dict(scope))
        except ModelRaisedError:
            del self.unsupported[noted:]  # whatever led up to the raise, such as formatting its message, is not needed
            raise
        if not any(other.always_raises for other in node.blocks):
            self.follows_example = False
            if block.computes:
                self.branches[node, taken] = origin
        return results

    def branch(self, node: ScriptNode, condition: Any, scope: Scope) -> Sequence[Any]:
        condition = maybe_static(condition)
        if not isinstance(condition, SYMBOLIC):
            return super().branch(node, condition, scope)
        then, otherwise = (partial(self._run_body, node, i == 0, b, [], scope) for i, b in enumerate(node.blocks))
        if node.blocks[1].always_raises:  # the raising branch goes first, so that the other is traced only once
            return trace_if(torch.sym_not(condition), otherwise, then)
        if node.blocks[0].always_raises:
            return trace_if(condition, then, otherwise)
        if node in self._specialised and hint(condition) is not None:
            taken = bool(likely(condition))
            reason = f"only one side of {self.origin(node)} is converted"
            self.tracer.checks.require(condition if taken else torch.sym_not(condition), reason)
            return super().branch(node, taken, scope)
        with self._dynamic(node, condition):
            return trace_if(condition, then, otherwise)

    def loop(self, node: ScriptNode, limit: Any, keep_going: Any, carried: list[Any], scope: Scope) -> Sequence[Any]:
        block, nodes, specialised = node.blocks[0], self.tracer.builder.nodes, node in self._specialised
        limit = (
            int(limit) if specialised and hint(limit) is not None else maybe_static(limit)
        )  # `int` fixes a dynamic axis
        index, first = 0, len(nodes)
        while not isinstance(keep_going, Unknown) and (
            is_static(keep_going) or (specialised and hint(keep_going) is not None)
        ):
            if known(index >= limit) or not keep_going:
                return carried
            is_long = len(nodes) - first > _MAX_UNROLLED_NODES or index > _MAX_UNROLLED_ITERATIONS
            if not is_static(limit) or (is_long and not specialised):
                break
            keep_going, *carried = self.run_block(block, [index, *carried], scope)
            keep_going = collapsed(narrowed(keep_going))
            index += 1
        if isinstance(keep_going, Unknown):
            return self.evaluate(node, [limit, keep_going, *carried], scope)
        if known(index >= limit):
            return carried

        def body(iteration: Any, *values: Any) -> list[Any]:
            again, *results = self._run_body(node, True, block, [iteration + index, *values], scope)
            return [collapsed(narrowed(again)), *results]

        with self._dynamic(node, limit, keep_going):
            remaining = limit if known(limit == NO_TRIP_LIMIT) else limit - index
            return trace_loop(remaining, maybe_static(keep_going), carried, body)


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_complex()


def _may_be_the_same(a: Any, b: Any) -> bool:
    if a is b or not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return False
    return not current().mutations.sources(binding_of(a)).isdisjoint(current().mutations.sources(binding_of(b)))


def _rank_test(x: Tensor, dims: Any = None) -> Any:
    """The condition under which `squeeze` drops an axis whose size is known only at run time, or None."""
    axes = range(x.ndim) if dims is None else per_axis(dims, 1) if x.ndim else ()
    tests = (x.shape[axis] == 1 for axis in axes if hint(x.shape[axis]) is None)
    return next((test for test in tests if current().shape_env.decided(expression(test)) is None), None)
