"""Scalar operators: their C++ templates for floats and integers, and their simplification at generation time."""

from __future__ import annotations

import operator
from collections.abc import Callable

from engine.codegen.ir.expressions import BOOL, INT64, CppOp, Dtype, Expression, Literal, literal, type_name, value_of
from engine.codegen.ir.indices import Linear
from engine.codegen.refusals import NoCppFormError

_FROM_STD = ("Sqrt", "Floor", "Ceil", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh",
                     "Acosh", "Atanh")  # fmt: skip
_FROM_SUPPORT = ("Exp", "Log", "Tanh", "Erf", "Sigmoid", "Softplus", "Sign")
_ON_FLOATS = {
    **{op: f"std::{op.lower()}({{0}})" for op in _FROM_STD},
    **{op: f"{op.lower()}({{0}})" for op in _FROM_SUPPORT},
    "Add": "{0} + {1}", "Sub": "{0} - {1}", "Mul": "{0} * {1}", "Div": "{0} / {1}", "Neg": "-{0}",
    "Abs": "std::fabs({0})", "Round": "std::nearbyint({0})", "Pow": "std::pow({0}, {1})",
    "Fmod": "std::fmod({0}, {1})", "Max": "maximum({0}, {1})", "Min": "minimum({0}, {1})",
    "Less": "{0} < {1}", "LessOrEqual": "{0} <= {1}", "Greater": "{0} > {1}", "GreaterOrEqual": "{0} >= {1}",
    "Equal": "{0} == {1}", "Where": "choose({0}, {1}, {2})", "IsNaN": "std::isnan({0})",
    "Larger": "larger({0}, {1})", "Smaller": "smaller({0}, {1})",
}  # fmt: skip
# Functions, since C++'s operators have undefined cases, and compilers warn if a type's range decides a comparison.
_ON_INTEGERS = {
    "Add": "plus<T>({0}, {1})", "Sub": "minus<T>({0}, {1})", "Mul": "times<T>({0}, {1})",
    "Div": "quotient<T>({0}, {1})", "Fmod": "leftover<T>({0}, {1})", "Mod": "modulo<T>({0}, {1})",
    "Neg": "minus<T>(0, {0})", "Abs": "times<T>({0}, sign<T>({0}))", "Sign": "sign<T>({0})",
    "Max": "maximum<T>({0}, {1})", "Min": "minimum<T>({0}, {1})",
    "Less": "less<T>({0}, {1})", "LessOrEqual": "!less<T>({1}, {0})", "Greater": "less<T>({1}, {0})",
    "GreaterOrEqual": "!less<T>({0}, {1})", "Equal": "equal<T>({0}, {1})", "Where": "choose<T>({0}, {1}, {2})",
    "And": "both({0}, {1})", "Or": "either({0}, {1})", "Xor": "!equal<T>({0}, {1})", "Not": "!{0}",
}  # fmt: skip
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "Less": operator.lt, "LessOrEqual": operator.le, "Greater": operator.gt, "GreaterOrEqual": operator.ge,
    "Equal": operator.eq,
}  # fmt: skip
OPERATORS = _ON_FLOATS.keys() | _ON_INTEGERS.keys()
_SAFE = 2**62
"""Sums of sizes within this cannot overflow."""


def result_type(op: str, dtype: Dtype) -> Dtype:
    return BOOL if op in _COMPARISONS or op == "IsNaN" else dtype


def template(op: str, dtype: Dtype) -> str:
    templates = _ON_FLOATS if dtype.kind == "f" else _ON_INTEGERS
    name = type_name(dtype)
    if op not in templates:
        raise NoCppFormError(f"computes in {dtype.name}")
    return templates[op].replace("<T>", f"<{name}>")


def compute(op: str, dtype: Dtype, *arguments: Expression) -> Expression:
    """Applies `op`, and simplifies the result if it can. `dtype` is that of the last argument."""
    sizes = [argument for argument in arguments if isinstance(argument, Linear)]
    simpler = _simplify_linear(op, *sizes) if len(sizes) == len(arguments) else _simplify_logic(op, *arguments)
    if simpler is None or (isinstance(simpler, Linear) and max(-simpler.low, simpler.high) > _SAFE):
        return CppOp(template(op, dtype), result_type(op, dtype), arguments)
    return simpler


def cast(x: Expression, source: Dtype, target: Dtype) -> Expression:
    if source == target or (isinstance(x, Linear) and target == INT64):
        return x
    if isinstance(x, Linear) and target.name == "int32" and x.terms:
        return x  # TensorFlow's exports keep their shapes in int32
    if (value := value_of(x)) is not None and source.kind != "f":
        return literal(source.type(value).astype(target), target)
    if target == BOOL:
        return CppOp(f"!equal<{type_name(source)}>({{0}}, 0)", BOOL, (x,))
    function = "to_integer" if source.kind == "f" and target.kind != "f" else "static_cast"
    return CppOp(f"{function}<{type_name(target)}>({{0}})", target, (x,))


def _simplify_logic(op: str, first: Expression, *others: Expression) -> Expression | None:
    if op in ("And", "Or") and isinstance(others[0], Literal):
        first, others = others[0], (first,)
    if not isinstance(first, Literal):
        return None
    match op:
        case "Where":
            return others[0 if first.value else 1]
        case "Not":
            return literal(not first.value, BOOL)
        case "And" | "Or":
            return others[0] if bool(first.value) == (op == "And") else first
    return None


def _simplify_linear(op: str, a: Linear, b: Linear | None = None) -> Expression | None:
    if b is None:
        return a * -1 if op == "Neg" else a if op == "Abs" and a.low >= 0 else None
    gap = a - b
    match op:
        case "Add":
            return a + b
        case "Sub":
            return gap
        case "Mul" if not a.terms or not b.terms:
            return a * b.offset if a.terms else b * a.offset
        case "Div" | "Mod" | "Fmod" if not b.terms and b.offset > 0 and a.low >= 0:
            return a // b.offset if op == "Div" else a % b.offset
        case "Max" | "Min" if gap.low >= 0 or gap.high <= 0:
            return a if (gap.low >= 0) == (op == "Max") else b
        case _ if op in _COMPARISONS:
            answers = {_COMPARISONS[op](number, 0) for number in (gap.low, gap.high, min(max(0, gap.low), gap.high))}
            return literal(answers.pop(), BOOL) if len(answers) == 1 else None
    return None
