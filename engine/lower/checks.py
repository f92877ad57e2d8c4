"""Conditions that the graph relies on, enforced inside the graph.

ONNX has no assert. A check is a `Reshape` that cannot be done when the condition fails, which every provider
reports. Its node name carries the message, so the downloaded file refuses the same inputs as the service does.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import onnx_ir as ir
import sympy

from engine.errors import Code
from engine.lower.builder import Builder
from engine.lower.sizes import Sizes, settle
from engine.runtimes.failures import check_name
from engine.torch_private import ShapeEnv, assume, expression, hint


class Checks:
    def __init__(self, builder: Builder, sizes: Sizes, shape_env: ShapeEnv) -> None:
        self._builder = builder
        self._sizes = sizes
        self._shape_env = shape_env
        self._required: dict[Any, str] = {}
        self.matched: set[Any] = set()
        """The symbols that an operator itself needs to equal something, such as a layer's width."""
        self.passed: list[ir.Value] = []
        """A zero from each check so far. The outputs are made to depend on these."""

    def zero_if(self, holds: ir.Value, message: str, code: Code = Code.MODEL_FAILED) -> ir.Value:
        """An int64 scalar zero, whose computation fails unless the bool scalar `holds` is true."""
        build = self._builder
        zero = build.Reshape([0], build.Where(holds, [1], [2]))
        node = zero.producer()
        assert node is not None
        node.name = check_name(build.new_name("check"), code, message)
        return build.Gather(zero, 0)  # not Squeeze, which ONNX Runtime would merge the check away with

    def assert_value(self, holds: ir.Value, message: str) -> None:
        self.passed.append(self.zero_if(holds, message))

    def assert_number(self, condition: Any, message: str) -> None:
        """The model's own assertion, on sizes or on a number read from a tensor."""
        if settle(condition) is True:
            return
        if hint(condition) and all(isinstance(term, sympy.Eq) for term in _terms(expression(condition))):
            for term in _terms(expression(condition)):
                self._shape_env.evaluate_expr(term)  # it fixes or ties axes, which the signature then shows
        else:
            self.assert_value(self._sizes.scalar(condition), message)

    def require(self, condition: Any, reason: str) -> None:
        """Restricts the graph to sizes for which `condition` holds, as it does in the example."""
        if settle(condition) is True:
            return
        if hint(condition) is None:
            self.assert_value(self._sizes.scalar(condition), reason)
        elif isinstance(expression(condition), sympy.Eq):
            self.matched |= expression(condition).free_symbols
            assume(condition)
        else:
            self._required.setdefault(expression(condition), reason)

    def restrictions(self) -> dict[Any, str]:
        """Each condition on the inputs' sizes that the graph needs, with its reason where one is known."""
        found = {guard.expr: "" for guard in self._shape_env.guards}
        found = {term: "" for guard in found for term in _terms(guard) if not _only_avoids_zero_or_one(term)}
        settled = {self._shape_env.replace(term): reason for term, reason in (found | self._required).items()}
        return {term: reason for term, reason in settled.items() if term.free_symbols}

    @contextmanager
    def body(self) -> Iterator[None]:
        """The scope of an `If` or `Loop` body, which has its own checks and must tie them to a result of its own."""
        outer, self.passed = self.passed, []
        try:
            with self._builder.scope():
                yield
        finally:
            self.passed = outer

    def after(self, zeros: Sequence[ir.Value], value: ir.Value) -> ir.Value:
        """`value`, but computed only once the checks that give these zeros have passed."""
        build = self._builder
        return build.Expand(value, build.Add(build.Shape(value), reduce(build.Add, zeros))) if zeros else value


def _terms(condition: Any) -> Iterator[Any]:
    yield from condition.args if isinstance(condition, sympy.And) else (condition,)


def _only_avoids_zero_or_one(term: Any) -> bool:
    """PyTorch's shape code has shortcuts for sizes 0 and 1, which the general path computes as well.

    Verification tries those sizes.
    """
    if isinstance(term, sympy.Or):
        return any(map(_only_avoids_zero_or_one, term.args))
    if isinstance(term, sympy.Ne):
        return bool({term.lhs, term.rhs} & {0, 1}) and not any(
            "Mod" in type(part).__name__ for part in sympy.preorder_traversal(term)
        )
    return isinstance(term, sympy.Rel) and term.rhs.is_Number and (term.rel_op, term.rhs) in ((">", 1), (">=", 2))


def show(term: Any, names: Mapping[str, str]) -> str:
    """A size or a condition on sizes, with the axes' names."""
    text = f"{term.lhs} {term.rel_op} {term.rhs}" if isinstance(term, sympy.Rel) else str(term)
    return re.sub(r"\b[su]\d+\b", lambda match: names.get(match[0], match[0]), text.replace("Python", ""))
