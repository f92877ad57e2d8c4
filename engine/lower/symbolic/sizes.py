"""Computes symbolic sizes and other Python numbers in the graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir
import sympy
import torch

from engine.graph.builder import Builder
from engine.importer.interpreter.builtins import SYMBOLIC
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.torch_private import expression

INT64, DOUBLE = ir.DataType.INT64, ir.DataType.DOUBLE
Size = int
"""Or a `torch.SymInt`, which PyTorch's own annotations treat as an int too."""

_VARIADIC = ("Add", "Mul", "Max", "Min", "And", "Or")
_COMPARISONS = {
    "Equality": "Equal", "StrictLessThan": "Less", "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater", "GreaterThan": "GreaterOrEqual",
}  # fmt: skip
_TO_INTEGER = {"FloorToInt": "Floor", "floor": "Floor", "CeilToInt": "Ceil", "ceiling": "Ceil", "RoundToInt": "Round"}
_ON_FLOATS = {
    "IntTrueDiv": "Div", "FloatTrueDiv": "Div", "FloatPow": "Pow",
    **{f"OpaqueUnaryFn_{name.lower()}": name for name in ("Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh")},
}  # fmt: skip


def maybe_static(number: Any) -> Any:
    """A plain Python number if the symbolic `number` has only one possible value, otherwise `number` itself."""
    if not isinstance(number, SYMBOLIC):
        return number
    value = expression(number)
    if value.free_symbols:
        return number
    if isinstance(number, torch.SymBool):
        return bool(value)
    return int(value) if isinstance(number, torch.SymInt) else float(value)


def known(condition: Any) -> bool:
    """Whether `condition` holds at every size. Unlike `bool()`, this never specialises the model to the example."""
    return maybe_static(condition) is True


class Sizes:
    """Translates sympy expressions into ONNX nodes."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._sources: dict[sympy.Basic, tuple[ir.Value, int | None]] = {}
        self._truths: dict[sympy.Basic, ir.Value] = {}
        self.used: set[sympy.Basic] = set()
        self.terms: dict[ir.Value, sympy.Basic] = {}
        """The expression for each integer value that `scalar` has returned."""

    def bind(self, number: Any, value: ir.Value, axis: int | None = None) -> None:
        """Records that a new symbol is the size of `value` along `axis` or, with no axis, the scalar `value`."""
        symbol = expression(number)
        if isinstance(number, torch.SymBool):  # PyTorch represents it as `symbol == 1`
            self._truths[symbol] = value
            symbol, value = symbol.lhs, self._builder.cast(value, INT64)
        if symbol.is_Symbol:
            self._sources.setdefault(symbol, (value, axis))

    def scalar(self, number: Any) -> ir.Value:
        value = self.compute(term := expression(number))
        if isinstance(number, torch.SymInt):
            self.terms[value] = term
        return value

    def vector(self, numbers: Sequence[Any]) -> ir.Value:
        parts: list[Any] = []
        for number in map(maybe_static, numbers):
            if not isinstance(number, SYMBOLIC):
                if not parts or not isinstance(parts[-1], list):
                    parts.append([])
                parts[-1].append(number)
            elif (source := self._sources.get(expression(number))) and source[1] is not None:
                parts.append(self._axis(expression(number)))
            else:
                parts.append(self._builder.Unsqueeze(self.scalar(number), [0]))
        if len(parts) > 1:
            return self._builder.Concat(*parts, axis=0)
        return (
            parts[0] if parts and not isinstance(parts[0], list) else self._builder.constant(parts and parts[0], INT64)
        )

    def _axis(self, symbol: sympy.Basic) -> ir.Value:
        value, axis = self._sources[symbol]
        assert axis is not None
        self.used.add(symbol)
        return self._builder.Shape(value, start=axis, end=axis + 1)

    def compute(self, term: Any) -> ir.Value:
        """`term` as an int64, float64 or bool scalar in the graph."""
        build = self._builder
        if term in (sympy.true, sympy.false):
            return build.constant(bool(term))
        if term in self._truths:
            return self._truths[term]
        if isinstance(term, sympy.Ne) and term.negated in self._truths:
            return build.Not(self._truths[term.negated])
        if term.is_Number:
            return build.constant(int(term), INT64) if term.is_Integer else build.constant(float(term), DOUBLE)
        if term.is_Symbol:
            if term not in self._sources:
                raise UnsupportedError("a size here depends on tensor data in a way that cannot be computed")
            value, axis = self._sources[term]
            return value if axis is None else build.Squeeze(self._axis(term), [0])
        if isinstance(term, sympy.Piecewise):
            *cases, (last, _) = term.args
            result = self.compute(last)
            for choice, condition in reversed(cases):
                result = build.Where(self.compute(condition), *self._alike([self.compute(choice), result]))
            return result
        return self._apply(type(term).__name__, term, self._alike([self.compute(part) for part in term.args]))

    def _alike(self, values: list[ir.Value]) -> list[ir.Value]:
        if any(value.dtype == DOUBLE for value in values):
            return [self._builder.cast(value, DOUBLE) for value in values]
        return values

    def _apply(self, name: str, term: Any, parts: list[ir.Value]) -> ir.Value:
        build = self._builder
        if name in _VARIADIC:
            return reduce(lambda a, b: build.single(name, a, b), parts)
        if name in _COMPARISONS:
            return build.single(_COMPARISONS[name], *parts)
        if name in _ON_FLOATS:
            return build.single(_ON_FLOATS[name], *(build.cast(part, DOUBLE) for part in parts))
        if name in _TO_INTEGER:
            return build.cast(build.single(_TO_INTEGER[name], build.cast(parts[0], DOUBLE)), INT64)
        match name:
            case "Unequality":
                return build.Not(build.Equal(*parts))
            case "ToFloat":
                return build.cast(parts[0], DOUBLE)
            case "Identity":
                return parts[0]
            case "Not" | "Abs":
                return build.single(name, *parts)
            case "ITE":
                return build.Or(build.And(parts[0], parts[1]), build.And(build.Not(parts[0]), parts[2]))
            case "TruncToInt":
                return build.cast(parts[0], INT64)
            case "Mod" | "PythonMod" if parts[0].dtype == INT64:
                return build.Mod(*parts)
            case "FloorDiv" | "CleanDiv" if parts[0].dtype == INT64:
                exact = name == "CleanDiv" or all(part.is_nonnegative for part in term.args)
                return build.Div(parts[0] if exact else build.Sub(parts[0], build.Mod(*parts)), parts[1])
            case "Pow" | "PowByNatural":
                return build.Pow(parts[0] if term.args[1].is_nonnegative else build.cast(parts[0], DOUBLE), parts[1])
        raise UnsupportedError(f"{name} of a size")
