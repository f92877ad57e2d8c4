"""Evaluates the guards that an exported program puts on its inputs. They are Python source, parsed but never run."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

_MAX_POWER = 8


def _power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, int | float) or exponent > _MAX_POWER:
        raise ValueError("a condition has too high a power")
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.USub: operator.neg, ast.Not: torch.sym_not,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge, ast.Pow: _power, ast.And: operator.and_, ast.Or: operator.or_,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Integer": int, "Add": lambda *terms: sum(terms), "Mul": lambda *terms: math.prod(terms), "abs": abs,
    "FloorDiv": operator.floordiv, "max": torch.sym_max, "min": torch.sym_min, "sym_max": torch.sym_max,
    "sym_min": torch.sym_min, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "float": torch.sym_float,
    "sym_float": torch.sym_float, "int": torch.sym_int,
}  # fmt: skip
_LAYOUT_GUARDS = (".stride()", ".storage_offset()", "._base")
"""Guards on memory layout are skipped: every input here is contiguous, and no result depends on the layout."""
_ASSUMED_MIN_SIZE = 2
"""Export assumes that a dynamic size is at least this, but PyTorch then accepts 0 and 1 too."""


def evaluate(text: str, names: Mapping[str, Any]) -> Any:
    """Evaluates arithmetic on sizes, written in Python or sympy's `srepr`. Raises `KeyError` for an unknown name."""

    def value(node: ast.AST) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name(id=name) | ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=str(name))]):
                return names[name]
            case ast.Subscript():
                return value(node.value)[value(node.slice)]
            case ast.Call(func=ast.Attribute(attr="size", value=tensor)):
                return value(tensor).shape
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(value, node.args))
            case ast.Attribute() if isinstance(fields := value(node.value), dict):
                return fields[node.attr]
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            case ast.UnaryOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](value(node.operand))
            case ast.BoolOp():
                return reduce(_OPERATORS[type(node.op)], map(value, node.values))
            case ast.Compare(ops=tests) if all(type(test) in _OPERATORS for test in tests):
                terms = list(map(value, [node.left, *node.comparators]))
                return reduce(operator.and_, (_OPERATORS[type(t)](*terms[i : i + 2]) for i, t in enumerate(tests)))
        raise ValueError(f"its condition {text!r:.100} cannot be read")

    return value(ast.parse(text, mode="eval").body)


def _only_symbol(text: str) -> str | None:
    nodes = list(ast.walk(ast.parse(text, mode="eval")))
    words = {node.value if isinstance(node, ast.Constant) else getattr(node, "id", None) for node in nodes}
    symbols = [word for word in words if isinstance(word, str) and word not in (*_FUNCTIONS, "Symbol")]
    return symbols[0] if len(symbols) == 1 else None


def conditions(program: Mapping[str, Any], inputs: Sequence[tuple[Any, Any]], named: Any) -> Iterator[tuple[Any, str]]:
    """Yields each condition with its reason. `inputs` pairs each expected description or constant with its value."""
    symbols: dict[str, Any] = {}
    derived = []
    for expected, given in inputs:
        if isinstance(given, Tensor):
            yield given.ndim == len(expected["sizes"]), f"it was exported with rank {len(expected['sizes'])}"
            pairs = list(zip(expected["sizes"], given.shape, strict=True))
        else:
            pairs = [(expected, given)]
        for entry, size in pairs:
            if not isinstance(entry, dict) or "as_expr" not in entry:
                fixed = entry["as_int"] if isinstance(entry, dict) else entry
                yield size == fixed, f"it was exported for {fixed!r} alone"
                continue
            text = entry["as_expr"]["expr_str"]
            if (symbol := _only_symbol(text)) and symbol not in symbols:  # of the form a * symbol + b
                offset, step = evaluate(text, {symbol: 0}), evaluate(text, {symbol: 1})
                symbols[symbol] = (size - offset) // (step - offset)
            derived.append((text, size))
    for text, size in derived:
        yield size == evaluate(text, symbols), "it was exported with these sizes tied"
    for symbol, size in symbols.items():
        limits = program["range_constraints"].get(symbol, {})
        if (limits.get("min_val") or 0) > _ASSUMED_MIN_SIZE:
            yield size >= limits["min_val"], "it was exported for that range"
        if limits.get("max_val") is not None and limits["max_val"] < 2**62:
            yield size <= limits["max_val"], "it was exported for that range"
    for guard in program.get("guards_code", ()):
        if not any(word in guard for word in _LAYOUT_GUARDS) and not guard.endswith(f">= {_ASSUMED_MIN_SIZE}"):
            yield evaluate(guard, {"L": named}), "export assumed it"
