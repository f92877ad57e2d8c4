"""Expression trees, each of which computes one element of a tensor."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

import numpy as np

from engine.codegen.ir.indices import BATCH, Atom, Linear
from engine.codegen.refusals import NoCppFormError
from engine.tensors.dtypes import Array

Dtype: TypeAlias = np.dtype[Any]
FLOAT, DOUBLE, INT64, BOOL = (np.dtype(name) for name in ("float32", "float64", "int64", "bool"))
_TYPES = {"float32": "float", "float64": "double", "bool": "bool"} | {
    f"{sign}int{bits}": f"std::{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def type_name(dtype: Dtype) -> str:
    if dtype.name not in _TYPES:
        raise NoCppFormError(f"computes in {'strings' if dtype.kind in 'OSU' else dtype.name}")
    return _TYPES[dtype.name]


class Role(Enum):
    """What a buffer holds. The value is the prefix of its C++ name."""

    INPUT, WEIGHT, SCRATCH, OUTPUT = "input", "w", "t", "output"


@dataclass(eq=False)
class Buffer:
    role: Role
    dtype: Dtype
    size: int
    array: Array | None = None


@dataclass(frozen=True, eq=False)  # -0.0 equals 0.0
class Literal:
    """A constant of any dtype but int64, whose constants are `Linear`."""

    dtype: Dtype
    value: Any


@dataclass(frozen=True)
class Load:
    buffer: Buffer
    index: Linear


@dataclass(frozen=True, eq=False)
class CppOp:
    """`template` is C++ from this package, never from the model, with `{0}`, `{1}`... for the arguments."""

    template: str
    dtype: Dtype
    arguments: tuple[Expression, ...]


Expression: TypeAlias = Linear | Literal | Load | CppOp


def literal(value: Any, dtype: Dtype) -> Linear | Literal:
    return Linear(offset=int(value)) if dtype == INT64 else Literal(dtype, dtype.type(value))


def value_of(expression: Expression) -> Any:
    """The value of a constant expression, or None."""
    if isinstance(expression, Linear):
        return None if expression.terms else expression.offset
    return expression.value if isinstance(expression, Literal) else None


def load(buffer: Buffer, index: Linear) -> Expression:
    if buffer.array is not None and not index.terms:
        return literal(buffer.array.flat[index.offset], buffer.dtype)
    return Load(buffer, index)


def as_index(expression: Expression, size: int) -> Linear:
    """Wraps an integer expression as an index. The caller guarantees that 0 <= expression < size."""
    return expression if isinstance(expression, Linear) else Linear.of(Atom("", 0, size - 1, expression))


def operands(expression: Expression) -> Iterable[Expression]:
    match expression:
        case Linear():
            return [atom.operand for atom, _ in expression.terms if atom.operand]
        case Load():
            return [expression.index]
        case CppOp():
            return expression.arguments
    return ()


def parts(*roots: Expression) -> list[Expression]:
    """All subexpressions of `roots`, each once."""
    found: dict[Expression, None] = {}
    stack = list(reversed(roots))
    while stack:
        if (expression := stack.pop()) not in found:
            found[expression] = None
            stack += reversed(list(operands(expression)))
    return list(found)


def variables(*roots: Expression) -> set[Atom]:
    atoms = [atom for part in parts(*roots) if isinstance(part, Linear) for atom, _ in part.terms]
    return {BATCH if atom.operand else atom for atom in atoms if not atom.operand or atom.by == BATCH.kind}
