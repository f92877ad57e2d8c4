"""Prints a kernel's statements as C++. Every identifier is generated, and none comes from the model."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from engine.codegen.ir.expressions import (
    FLOAT,
    INT64,
    Buffer,
    CppOp,
    Dtype,
    Expression,
    Literal,
    Load,
    operands,
    parts,
    type_name,
)
from engine.codegen.ir.indices import Atom, Linear
from engine.codegen.ir.kernels import Assignment, Product

_MAX_INLINE_LENGTH = 48
_PLACEHOLDER = re.compile(r"(?:(?<=\()|(?<=, ))\{(\d+)\}(?=[,)])|\{(\d+)\}")
"""Group 1 matches a placeholder that is a whole argument of a function, and so needs no brackets."""


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def number(value: Any, dtype: Dtype) -> str:
    """The shortest text that reads back as exactly `value`."""
    if dtype.kind == "f":
        if math.isfinite(value):
            return f"{value!s}f" if dtype == FLOAT else str(value)
        return "not_a_number" if math.isnan(value) else "infinity" if value > 0 else "-infinity"
    if dtype.kind == "b":
        return "true" if value else "false"
    return "INT64_MIN" if value == -(2**63) else f"{value}u" if value >= 2**63 else str(value)


def _bracketed(text: str) -> str:
    outside, previous = text, ""
    while outside != previous:
        previous, outside = outside, re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", outside)
    return f"({text})" if " " in outside or text.startswith("-") else text


class Printer:
    """Prints one statement. `names` are the names of the buffers in the enclosing function."""

    def __init__(self, statement: Assignment | Product, names: Mapping[Buffer, str]) -> None:
        self._statement, self._names = statement, names
        everything = parts(*statement.expressions)
        self._sums = [part for part in everything if isinstance(part, Linear)]
        self._uses = Counter(operand for part in everything for operand in operands(part))
        self._texts: dict[Expression, str] = {}
        self._locals: list[str] = []
        self._absorbed: set[Atom] = set()
        self._numbers = count()

    def lines(self, *, is_alone: bool) -> list[str]:
        """The statement's lines. Its variables get their own scope, unless it is alone in its function."""
        statement = self._statement
        loops = self._merged(statement.loops)
        body = self._product(statement) if isinstance(statement, Product) else self._assignment(statement)
        if not loops:
            return ["{", *indented(body), "}"] if len(body) > 1 and not is_alone else body
        for at, (name, size) in enumerate(reversed(loops)):
            head = f"for (Index {name} = 0; {name} < {size}; ++{name})"
            body = [f"{head} {{", *indented(body), "}"] if not at and len(body) > 1 else [head, *indented(body)]
        return body

    def _merged(self, loops: Sequence[Atom]) -> list[tuple[str, int]]:
        """Merges two nested loops into one if every address is contiguous across them. Returns names and counts."""
        merged: list[tuple[Atom, int]] = []
        for loop in reversed([loop for loop in loops if loop.high]):
            if merged and all(each.factor(loop) == each.factor(merged[0][0]) * merged[0][1] for each in self._sums):
                merged[0] = merged[0][0], merged[0][1] * (loop.high + 1)
                self._absorbed.add(loop)
            else:
                merged.insert(0, (loop, loop.high + 1))
        return [(loop.kind, size) for loop, size in merged]

    def _assignment(self, statement: Assignment) -> list[str]:
        folds = self._merged(statement.fold.loops) if statement.fold else []
        target = self._format(statement.target) if statement.target else None
        value = self._format(statement.value)
        if not statement.fold or not statement.target:
            return [*self._locals, f"{target} = {value};" if target else f"ok &= {value};"]
        kind = type_name(statement.target.buffer.dtype)
        combine = (
            f"const auto combine = []({kind} a, {kind} b) {{ return {statement.fold.combine.format('a', 'b')}; }};"
        )
        start, body = self._format(statement.fold.start), [*self._locals, f"return {value};"]
        for at, (name, size) in enumerate(reversed(folds), 1):
            counter = f"Index {name}" if re.search(rf"\b{name}\b", " ".join(body)) else "Index"
            use = f"{target} =" if at == len(folds) else "return"
            body = [f"{use} fold<{size}, {kind}>({start}, combine, [&]({counter}) {{", *indented(body), "});"]
        return [combine, *body]

    def _product(self, product: Product) -> list[str]:
        left, right, target = (self._pointer(each) for each in (product.left, product.right, product.target))
        row, column = (self._function(name, body) for name, body in (("m", product.row), ("k", product.column)))
        return [
            f"multiply<{', '.join(map(str, product.sizes))}>(",
            *indented([f"{left}, {row}, {column},", f"{right}, {target});"]),
        ]

    def _function(self, name: str, body: Linear) -> str:
        return f"[&](Index{f' {name}' if body.terms else ''}) -> Index {{ return {self._format(body)}; }}"

    def _pointer(self, start: Load) -> str:
        offset = self._format(start.index)
        return self._names[start.buffer] + ("" if offset == "0" else f" + {_bracketed(offset)}")

    def _text(self, expression: Expression) -> str:
        """The expression as C++. One that is long, or used more than once, is put in a local variable."""
        if expression not in self._texts:
            text = self._format(expression)
            is_worth_it = self._uses[expression] > 1 or len(text) > _MAX_INLINE_LENGTH
            if isinstance(expression, CppOp | Load) and is_worth_it and isinstance(self._statement, Assignment):
                dtype = expression.dtype if isinstance(expression, CppOp) else expression.buffer.dtype
                name = f"v{next(self._numbers)}"
                self._locals.append(f"const {type_name(dtype)} {name} = {text};")
                text = name
            self._texts[expression] = text
        return self._texts[expression]

    def _format(self, expression: Expression) -> str:
        match expression:
            case Linear():
                return self._sum(expression)
            case Literal(dtype, value):
                text = number(value, dtype)
                is_typed = dtype.kind != "f" or dtype == FLOAT or math.isfinite(value)
                return text if is_typed else f"static_cast<double>({text})"
            case Load(buffer, index):
                return f"{self._names[buffer]}[{self._sum(index)}]"
        texts = list(map(self._text, expression.arguments))
        return _PLACEHOLDER.sub(
            lambda match: texts[int(match[1])] if match[1] else _bracketed(texts[int(match[2])]), expression.template
        )

    def _sum(self, linear: Linear) -> str:
        terms = sorted((term for term in linear.terms if term[0] not in self._absorbed), key=lambda term: -abs(term[1]))
        texts = [
            (factor, self._atom(atom) + (f" * {abs(factor)}" if abs(factor) != 1 else "")) for atom, factor in terms
        ]
        if not texts:
            return number(linear.offset, INT64)
        if linear.offset:
            texts.append((linear.offset, str(abs(linear.offset))))
        joined = "".join(f" {'-' if sign < 0 else '+'} {text}" for sign, text in texts)
        return f"-{joined[3:]}" if texts[0][0] < 0 else joined[3:]

    def _atom(self, atom: Atom) -> str:
        if atom.operand is None:
            return atom.kind
        operand = _bracketed(self._text(atom.operand))
        return f"{operand} {atom.kind} {atom.by}" if atom.kind else operand
