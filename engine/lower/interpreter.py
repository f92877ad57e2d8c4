"""The interpreter that drives the tracer. It continues after an unsupported operator, to report them all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir
from torch import Tensor

from engine.errors import Code, GraphferryError, summarise
from engine.importer.interpreter import operators
from engine.importer.interpreter.builtins import BUILTINS, PROPERTIES, ModelRaisedError, PartialText
from engine.importer.interpreter.interpreter import Instance, Interpreter, Origin, Scope, UnsupportedError
from engine.importer.ir.script import Script, ScriptNode
from engine.importer.unsupported import by_operator, finding, listed
from engine.lower.control_flow.dicts import UNKNOWN_TEXT
from engine.lower.control_flow.values import UNKNOWN, Unknown
from engine.lower.support import is_covered
from engine.lower.tracing.aliasing import TensorData, binding_of
from engine.lower.tracing.tracer import Tracer
from engine.tensors.torch_arrays import onnx_dtype
from engine.torch_private import GuardOnDataDependentSymNode, Op, tree_map

_INSPECTED_ARGUMENTS = {
    **dict.fromkeys(("prim::CallFunction", "prim::TupleConstruct", "prim::ListConstruct", "prim::DictConstruct"), 0),
    **dict.fromkeys(("prim::unchecked_cast", "prim::unchecked_unwrap_optional", "prim::RaiseException"), 0),
    **dict.fromkeys(("prim::CallMethod", "prim::SetAttr", "aten::append"), 1),
    **dict.fromkeys(("prim::Loop", "aten::insert", "aten::_set_item"), 2),
}
"""For nodes that only pass some arguments on: how many leading arguments they inspect."""
CHANGES_A_CONTAINER = frozenset(
    f"aten::{name}"
    for name in ("append", "insert", "_set_item", "Delete", "pop", "popitem", "extend", "add_", "mul_", "reverse",
                 "clear", "remove", "sort", "setdefault", "update")
)  # fmt: skip
_MOVES_ITEMS = frozenset(("aten::__getitem__", "aten::len", "aten::slice", "aten::list", "prim::ListUnpack"))
_MAKES_MESSAGES = frozenset(
    ("aten::format", "aten::add", "aten::str", "aten::warn", "prim::Print", "prim::CallFunction", "prim::CallMethod",
     "prim::SetAttr")
)  # fmt: skip
_PYTORCH_REFUSES = (RuntimeError, IndexError, ValueError)


def inspected(node: ScriptNode, args: list[Any]) -> list[tuple[int, int | None, Any]]:
    """The values that a node inspects, as (argument position, index in that list argument or None, value)."""
    found: list[tuple[int, int | None, Any]] = []
    for position, arg in enumerate(args[: _INSPECTED_ARGUMENTS.get(node.kind)]):
        found.append((position, None, arg))
        if type(arg) is list and node.kind not in _MOVES_ITEMS and node.kind not in CHANGES_A_CONTAINER:
            found += [(position, index, item) for index, item in enumerate(arg)]
    return found


class LoweringInterpreter(Interpreter):
    def __init__(self, script: Script, tracer: Tracer, changed_constants: frozenset[str]) -> None:
        self.tracer = tracer
        self.unsupported: list[tuple[Origin, str]] = []
        self.fixed_at: dict[Any, Origin] = {}
        """The operator call at which each symbol was found to equal a number or another symbol."""
        self.saved: dict[str, tuple[Instance, str, Any]] = {}
        """Each attribute that the call may read before assigning it, with its owner, name and saved value."""
        self.constants: dict[str, Tensor] = {}
        self.unknown_constants: dict[ir.Value, str] = {}
        self.may_be_rejected = False
        """Whether the current operator's arguments come from one option of a `Choice`, which PyTorch might reject."""
        self._changed_constants = changed_constants
        self._owned: dict[int, tuple[Tensor, Tensor]] = {}
        super().__init__(script)

    def own(self, tensor: Tensor, name: str) -> Tensor:
        if id(tensor) not in self._owned:
            is_constant = name.rpartition(".")[2] == "constant" and name not in self.script.attributes
            label = f"{name} {len(self.constants)}"
            if is_constant and label in self._changed_constants:
                traced = self._placeholder(tensor)
                self.unknown_constants[self.tracer.value(traced)] = name
            else:
                traced = self.tracer.lift(tensor, name)
            if is_constant:
                self.constants[label] = traced
            binding_of(traced).created_at = 0
            self._owned[id(tensor)] = tensor, traced
        return self._owned[id(tensor)][1]

    def adopt(self, value: Any, path: str) -> Any:
        adopted = super().adopt(value, path)
        self.tracer.mutations.register(adopted, created_at=0)
        return adopted

    def get_attribute(self, instance: Instance, name: str) -> Any:
        if name not in instance.attributes:
            self.saved[instance.path_of(name)] = instance, name, super().get_attribute(instance, name)
        return instance.attributes[name]

    def set_attribute(self, instance: Instance, name: str, value: Any) -> None:
        mutations = self.tracer.mutations
        if self.tracer.shape_env.nested and instance.native is not None:
            self.get_attribute(instance, name)  # load the value that it keeps if this body does not run
        if name in instance.attributes:
            mutations.replace(mutations.attribute(instance, name))
        mutations.invalidate_aliases(mutations.container(instance.attributes))
        super().set_attribute(instance, name, value)

    def evaluate(self, node: ScriptNode, args: list[Any], scope: Scope) -> Sequence[Any]:
        self.tracer.set_origin(origin := self.origin(node))
        if node.kind == "prim::RaiseException":
            message = args[0].strip().rstrip(":") if isinstance(args[0], str) else ""
            kind = str(args[1]).rpartition(".")[2] if args[1:] and args[1] else "an exception"
            raise ModelRaisedError(f"{message or kind}, in {origin.location}")
        if unknown := next((value for *_, value in inspected(node, args) if isinstance(value, Unknown)), None):
            return self._skip(node, args, scope, unknown)
        try:
            results = self.compute(node, args, scope)
        except (ModelRaisedError, GraphferryError, MemoryError):
            raise
        except Exception as error:  # PyTorch ran the example, so any other failure is a gap in the converter
            self.note_unsupported(origin, error)
            return self._skip(node, args, scope, UNKNOWN)
        finally:
            for symbol in self.tracer.shape_env.replacements.keys() - self.fixed_at.keys():
                self.fixed_at[symbol] = origin
        for result in results:
            self.tracer.mutations.register(result)
        return results

    def compute(self, node: ScriptNode, args: list[Any], scope: Scope) -> Sequence[Any]:
        """Evaluates a node that inspects no `Unknown` argument."""
        if node.kind not in _MAKES_MESSAGES and any(isinstance(arg, PartialText) for arg in args):
            raise UnsupportedError(UNKNOWN_TEXT)
        if node.kind == "prim::requires_grad" and self.tracer.tape:
            return [self.tracer.tape.tracks(args[0])]
        if node.kind in CHANGES_A_CONTAINER and isinstance(args[0], list | dict):
            self.tracer.mutations.write(self.tracer.mutations.container(args[0]))
        try:
            return super().evaluate(node, args, scope)
        except (IndexError, KeyError, ZeroDivisionError) as error:
            if node.kind in BUILTINS and self.unsupported and not self.tracer.shape_env.nested:
                return [UNKNOWN] * len(node.outputs)  # a skipped node would have added the item
            if node.kind not in BUILTINS or not self.tracer.shape_env.nested:
                raise
            raise ModelRaisedError(self.tracer.locate(f"{type(error).__name__}: {error}")) from None

    def require(self, conditions: Iterable[tuple[Any, str]]) -> None:
        for holds, reason in conditions:
            self.tracer.checks.require(holds, reason)

    def note_unsupported(self, origin: Origin, error: Exception) -> None:
        self.unsupported.append((origin, _reason(error)))

    def _skip(self, node: ScriptNode, args: list[Any], scope: Scope, unknown: Unknown) -> Sequence[Any]:
        """Gives up on a node, but still looks for unsupported operators in it and in its blocks."""
        writes = node.kind in CHANGES_A_CONTAINER or (node.op and any(p.written for p in operators.parameters(node.op)))
        if unknown.reason and (node.blocks or (writes and not isinstance(args[0], Unknown))):
            self.unsupported.append((self.origin(node), unknown.reason))
        is_noted = self.unsupported and self.unsupported[-1][0].node is node
        if node.op and node.kind not in BUILTINS | PROPERTIES and not is_covered(node.op) and not is_noted:
            self.unsupported.append((self.origin(node), ""))
        for block in node.blocks:
            try:
                self.run_block(block, [UNKNOWN] * len(block.inputs), scope)
            except ModelRaisedError:
                continue
        return [unknown] * len(node.outputs)

    def apply(self, node: ScriptNode, op: Op, args: list[Any]) -> Any:
        if self.may_be_rejected:
            self._predict(op, args)
        try:
            return self.tracer.apply(op, args)
        except ModelRaisedError:
            raise
        except Exception as error:
            if isinstance(expected := self._predict(op, args), Exception):
                raise
            self.note_unsupported(self.origin(node), error)
            return tree_map(self._placeholder, expected)

    def _predict(self, op: Op, args: list[Any]) -> Any:
        """The call's shapes and dtypes, or the exception. Inside a body, PyTorch's own error becomes a model error."""
        shape_env = self.tracer.shape_env
        guessed = shape_env.guessed
        try:
            return self.tracer.predict(op, args)
        except Exception as error:
            is_ours = shape_env.guessed > guessed or "symbolic" in str(error).lower() or "SymInt" in str(error)
            if shape_env.nested and type(error) in _PYTORCH_REFUSES and not is_ours:
                raise ModelRaisedError(self.tracer.locate(summarise(error, 200))) from None
            return error

    def _placeholder(self, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return like
        if like.dtype.is_complex:
            part = self._placeholder(self.tracer.make(like.shape, like.dtype.to_real(), TensorData()))
            return self.tracer.make(like.shape, like.dtype, TensorData(parts=(part, part)))
        return self.tracer.wrap(self.tracer.builder.placeholder(onnx_dtype(like.dtype)), like.shape)

    def findings(self) -> list[dict[str, Any]]:
        places = dict.fromkeys(self.unsupported)
        return by_operator(finding(at.op, at.module, at.source, reason) for at, reason in places)

    def raise_unsupported(self) -> None:
        if self.unsupported:
            raise unsupported_error(self.findings())


def unsupported_error(findings: list[dict[str, Any]]) -> GraphferryError:
    return GraphferryError(
        Code.UNSUPPORTED_OP,
        f"The model uses what cannot be converted to ONNX: {listed(findings)}. "
        "Rewrite those parts with other operators, or send runtime=auto to have PyTorch run the model.",
        unsupported=findings,
    )


def _reason(error: Exception) -> str:
    if isinstance(error, GuardOnDataDependentSymNode):
        return "it needs a size or number that depends on tensor data"
    return str(error) if isinstance(error, UnsupportedError) else summarise(error, 200)
