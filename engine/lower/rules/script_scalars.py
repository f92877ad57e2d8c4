"""TorchScript's operators on numbers, for the cases where sympy would give a different answer from the model."""

from __future__ import annotations

from typing import Any

import torch

from engine.importer.interpreter.builtins import BUILTINS, SYMBOLIC
from engine.importer.ir.script import ScriptNode
from engine.lower.rules.helpers import as_tensor, aten, likely, number_of
from engine.lower.symbolic.sizes import maybe_static
from engine.lower.tracing.tracer import current
from engine.torch_private import expression, hint

COMPARISONS = frozenset(f"aten::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge", "Bool"))


def are_symbolic_numbers(args: list[Any]) -> bool:
    return any(isinstance(arg, SYMBOLIC) for arg in args) and all(isinstance(a, (int, float, *SYMBOLIC)) for a in args)


def needs_tensors(node: ScriptNode, args: list[Any]) -> bool:
    """Whether to compute it on tensors. Sympy has no NaN (`not a > b` becomes `a <= b`), and lacks some functions."""
    has_floats = any(isinstance(arg, float | torch.SymFloat) for arg in args)
    if node.kind in COMPARISONS:
        return node.kind != "aten::Bool" and has_floats and not all(map(_is_made_of_sizes, args))
    if node.kind in ("aten::floordiv", "aten::remainder"):
        return has_floats
    if node.kind in ("aten::__and__", "aten::__or__"):
        return _result_type(node) == "int"
    return node.kind not in BUILTINS and _result_type(node) in ("int", "float", "bool")


def _is_made_of_sizes(number: Any) -> bool:
    return hint(number) is not None and all(symbol.is_integer for symbol in expression(number).free_symbols)


def _result_type(node: ScriptNode) -> str:
    assert node.op is not None
    return ", ".join(str(result.type) for result in node.op._schema.returns)


def through_tensors(node: ScriptNode, args: list[Any]) -> Any:
    is_float = _result_type(node) == "float" or any(isinstance(arg, float | torch.SymFloat) for arg in args)
    function = getattr(aten, node.kind.removeprefix("aten::").replace("floordiv", "floor_divide"))
    return function(*(as_tensor(arg, torch.float64 if is_float else torch.int64) for arg in args)).item()


def differs_when_empty(node: ScriptNode, args: list[Any]) -> bool:
    """Whether a comparison is constant only because the inputs' sizes are assumed to be positive."""
    if node.kind not in COMPARISONS or not all(isinstance(arg, int | torch.SymInt) for arg in args):
        return False
    result = maybe_static(BUILTINS[node.kind](*args))
    gap = expression(args[0] - sum(args[1:]))
    gaps = (current().shape_env.at_zero(gap, symbol) for symbol in gap.free_symbols if symbol.is_positive)
    return isinstance(result, bool) and any(
        zero is not None and BUILTINS[node.kind](*[zero, 0][: len(args)]) != result for zero in gaps
    )


def as_opaque(number: Any) -> Any:
    """The same number as a new symbol, about which nothing is assumed."""
    if not isinstance(number, SYMBOLIC):
        return number
    return number_of(current().sizes.scalar(number), int, likely=likely(number) if hint(number) is None else None)
