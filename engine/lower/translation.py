"""The replay that drives the tracer. It goes on after an unsupported operator, to find them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.describe import SOURCE_MODULE, SOURCE_OP
from engine.errors import Code, GraphferryError, summarise
from engine.export import operators
from engine.export.builtins import BUILTINS, PROPERTIES, SYMBOLIC, ModelRaisedError
from engine.export.replay import Instance, Origin, Replay, Scope, UnsupportedError
from engine.export.script import Node, Script
from engine.lower.bindings import Content, binding_of
from engine.lower.sizes import settle
from engine.lower.support import is_covered
from engine.lower.tracer import Tracer
from engine.tensors.torch_arrays import onnx_dtype
from engine.torch_private import GuardOnDataDependentSymNode, Op, hint, tree_leaves, tree_map

_CARRY_ANYTHING = frozenset(("prim::CallMethod", "prim::CallFunction", "prim::SetAttr", "prim::TupleConstruct"))


class _Unknown:
    """The result of something that could not be traced."""


UNKNOWN = _Unknown()


class Translation(Replay):
    """`state` names buffers and attributes to treat as unknown, to see whether they reach a result."""

    def __init__(self, script: Script, tracer: Tracer, state: frozenset[str] = frozenset()) -> None:
        super().__init__(script)
        self.tracer = tracer
        self.unsupported: list[tuple[Origin, str]] = []
        self.steps: list[list[Tensor]] | None = None
        """If a list, it collects the tensors that each operator call gives."""
        self.state_values: dict[ir.Value, str] = {}
        self.fixed_at: dict[Any, Origin] = {}
        """Where each symbol was found to be a number, or another symbol."""
        self.unknown_had_effect = False
        self._state = state
        self._owned: dict[int, tuple[Tensor, Tensor, Content, str]] = {}
        self._replaced: dict[str, tuple[Instance, str, Any]] = {}

    def own(self, tensor: Tensor, name: str) -> Tensor:
        if id(tensor) not in self._owned:
            traced = self._stand_in(tensor) if name in self._state else self.tracer.lift(tensor, name)
            if name in self._state:
                self.state_values[self.tracer.value(traced)] = name
            self._owned[id(tensor)] = tensor, traced, binding_of(traced).content, name
        return self._owned[id(tensor)][1]

    def get_attribute(self, instance: Instance, name: str) -> Any:
        value = super().get_attribute(instance, name)
        is_state = instance.path_of(name) in self._state and instance.path_of(name) not in self._replaced
        return UNKNOWN if is_state and not isinstance(value, Tensor) else value

    def set_attribute(self, instance: Instance, name: str, value: Any) -> None:
        if instance.native is not None:
            self._replaced.setdefault(instance.path_of(name), (instance, name, instance.attributes.get(name, UNKNOWN)))
        super().set_attribute(instance, name, value)

    def changed_state(self) -> frozenset[str]:
        """What this call read from the model and then changed."""
        written = {name for _, traced, first, name in self._owned.values() if binding_of(traced).content is not first}
        replaced = {
            path
            for path, (instance, name, first) in self._replaced.items()
            if first is not UNKNOWN and not _same(first, instance.attributes[name])
        }
        grown = {path for path, (container, first) in self.containers.items() if not _same(container, first)}
        return frozenset(written | replaced | grown)

    def evaluate(self, node: Node, args: list[Any], scope: Scope) -> Sequence[Any]:
        origin = self.tracer.origin = self.origin(node)
        self.tracer.builder.metadata = {SOURCE_OP: origin.op, SOURCE_MODULE: origin.module}
        if node.kind not in _CARRY_ANYTHING and any(leaf is UNKNOWN for arg in args for leaf in _items(arg)):
            self.unknown_had_effect |= bool(
                node.blocks or (node.op and any(p.written for p in operators.parameters(node.op)))
            )
            if node.op is not None and node.kind not in BUILTINS | PROPERTIES and not is_covered(node.op):
                self.unsupported.append((origin, ""))
            return self._skip(node, scope)
        if node.kind == "prim::CallMethod" and args[0] is UNKNOWN:
            return [UNKNOWN]
        try:
            return super().evaluate(node, args, scope)
        except (ModelRaisedError, GraphferryError, MemoryError):
            raise
        except Exception as error:  # PyTorch ran this example, so whatever went wrong is a gap of ours
            self.unsupported.append((origin, _reason(error)))
            return self._skip(node, scope)
        finally:
            self._note_fixed(origin)

    def _note_fixed(self, origin: Origin) -> None:
        for symbol in self.tracer.shape_env.replacements.keys() - self.fixed_at.keys():
            self.fixed_at[symbol] = origin

    def _skip(self, node: Node, scope: Scope) -> Sequence[Any]:
        for block in node.blocks:
            if not block.always_raises:
                self.run_block(block, [UNKNOWN] * len(block.inputs), scope)
        return [UNKNOWN] * len(node.outputs)

    def apply(self, node: Node, op: Op, args: list[Any]) -> Any:
        try:
            result = self.tracer.apply(op, args)
        except Exception as error:
            try:
                result = tree_map(self._stand_in, self.tracer.predict(op, args))
            except Exception:
                raise error from None
            self.unsupported.append((self.origin(node), _reason(error)))
        if self.steps is not None:
            self.steps.append([self.tracer.copy(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)])
        return result

    def _stand_in(self, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return like
        if like.dtype.is_complex:
            part = self._stand_in(self.tracer.make(like.shape, like.dtype.to_real(), Content()))
            return self.tracer.make(like.shape, like.dtype, Content(parts=(part, part)))
        return self.tracer.wrap(self.tracer.builder.placeholder(onnx_dtype(like.dtype)), like.shape)

    def branch(self, node: Node, condition: Any, scope: Scope) -> Sequence[Any]:
        condition = settle(condition)
        if not isinstance(condition, SYMBOLIC):
            return super().branch(node, condition, scope)
        origin = self.origin(node)
        for raises, holds, taken in ((0, torch.sym_not(condition), 1), (1, condition, 0)):
            if node.blocks[raises].always_raises:
                self.tracer.checks.assert_number(holds, f"{self._message(node, raises, scope)}, at {origin}")
                return self.run_block(node.blocks[taken], [], scope)
        if hint(condition) is None:
            raise UnsupportedError("a branch that depends on tensor data")
        side = bool(hint(condition))
        self.tracer.checks.require(
            condition if side else torch.sym_not(condition), f"only one side of {origin} is converted"
        )
        return super().branch(node, side, scope)

    def _message(self, node: Node, side: int, scope: Scope) -> str:
        """What a block that only raises would say."""
        noted = len(self.unsupported)
        try:
            with self.tracer.checks.body():
                Replay.run_block(self, node.blocks[side], [], scope)
        except ModelRaisedError as error:
            return str(error).strip().rstrip(":") or "an assertion failed"
        finally:
            del self.unsupported[noted:]
        return "the model raised an exception"

    def loop(self, node: Node, limit: Any, going: Any, carried: list[Any], scope: Scope) -> Sequence[Any]:
        if hint(limit) is None:
            raise UnsupportedError("a loop whose length depends on tensor data")
        count = int(limit)  # this fixes a free axis, which is then reported
        self._note_fixed(self.origin(node))
        for index in range(count):
            if going is UNKNOWN or hint(going) is None:
                raise UnsupportedError("a loop whose end depends on tensor data")
            if not going:
                break
            going, *carried = self.run_block(node.blocks[0], [index, *carried], scope)
        return carried

    def raise_unsupported(self) -> None:
        found: dict[str, dict[str, Any]] = {}
        for origin, reason in self.unsupported:
            entry = found.setdefault(
                origin.op, {"op": origin.op, "count": 0, "module": origin.module, "source": origin.source}
            )
            entry["count"] += 1
            entry.setdefault("text", str(origin) + (f": {reason}" if reason else ""))
            if reason:
                entry.setdefault("reason", reason)
        if found:
            listing = "; ".join(entry.pop("text") for entry in found.values())
            raise GraphferryError(
                Code.UNSUPPORTED_OP,
                f"The model uses what cannot be converted to ONNX: {listing}. "
                "Rewrite those parts with other operators, or move them out of the model.",
                unsupported=list(found.values()),
            )


def _items(arg: Any) -> Sequence[Any]:
    return arg if isinstance(arg, list) else [arg]


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return _same(list(a.items()), list(b.items()))
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _reason(error: Exception) -> str:
    if isinstance(error, GuardOnDataDependentSymNode):
        return "it needs a size or number that depends on tensor data"
    return str(error) if isinstance(error, UnsupportedError) else summarise(error, 200)
