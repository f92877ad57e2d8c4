"""Run-time asserts for the conditions that the graph relies on.

ONNX has no assert. A check is a `Reshape` that is impossible when the condition is false, which every execution
provider reports. The node's name carries the message, so ONNX Runtime refuses the same inputs from the downloaded file.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import onnx_ir as ir
import sympy

from engine.backends.failures import check_name
from engine.errors import Code
from engine.graph.builder import Builder, NodeScope
from engine.importer.interpreter.builtins import ModelRaisedError
from engine.lower.symbolic.shape_env import Assumptions, ScopedShapeEnv, conjuncts, only_avoids_zero_or_one
from engine.lower.symbolic.sizes import Sizes, maybe_static
from engine.passes.nodes import zero_if
from engine.torch_private import assume, expression, hint


@dataclass
class BodyScope:
    """The scope of an `If` or `Loop` body. One of the body's own outputs must depend on the checks made in it."""

    nodes: NodeScope
    assumptions: Assumptions
    passed: list[ir.Value] = field(default_factory=list)


class RuntimeAsserts:
    def __init__(self, builder: Builder, sizes: Sizes, shape_env: ScopedShapeEnv) -> None:
        self._builder = builder
        self._sizes = sizes
        self._shape_env = shape_env
        self._required: dict[Any, str] = {}
        self.matched: set[Any] = set()
        """The symbols that an operator requires to equal something, such as a layer's width."""
        self.enumerated: set[tuple[Any, Any]] = set()
        """Each pair of a count and a size for which `arange(count)` indexes an axis of that size."""
        self.passed: list[ir.Value] = []
        """The zero that each check so far outputs. The graph's outputs are made to depend on these."""
        self.assertions: set[ir.Value] = set()
        """The zeros that come from the model's own assertions."""
        self.reordered = False
        """Whether some nodes now depend on later ones, so that the graph needs a topological sort."""
        self.locate: Callable[[str], str] = str
        shape_env.enforce = lambda term: self._assert_term(term, self.locate("the sizes here do not fit the operator"))

    def zero_if(self, holds: ir.Value, message: str, code: Code = Code.MODEL_FAILED) -> ir.Value:
        """An int64 scalar zero, whose computation fails unless the bool scalar `holds` is true."""
        return zero_if(self._builder, holds, check_name(self._builder.new_name("check"), code, message))

    def assert_value(self, holds: ir.Value, message: str, code: Code = Code.MODEL_FAILED) -> ir.Value:
        """Like `zero_if`, and also makes the graph's outputs depend on the check."""
        self.passed.append(zero := self.zero_if(holds, message, code))
        return zero

    def _assert_term(self, term: Any, message: str) -> None:
        self.assert_value(self._sizes.compute(term), message)
        self._shape_env.learn(term)

    def assert_number(self, condition: Any, message: str) -> None:
        """Converts one of the model's own assertions, on sizes or on a number read from a tensor."""
        term = expression(condition)
        if (holds := self._shape_env.decided(term)) is not None:
            if not holds:
                raise ModelRaisedError(message)
        elif hint(condition) and not self._shape_env.nested and all(isinstance(t, sympy.Eq) for t in conjuncts(term)):
            for equation in conjuncts(term):
                self._shape_env.evaluate_expr(equation)  # fixes or ties axes, which the signature then shows
        else:
            self._assert_term(term, message)
            self.assertions.add(self.passed[-1])

    def require(self, condition: Any, reason: str) -> None:
        """Restricts the graph, or the body being traced, to sizes for which `condition` holds."""
        term = expression(condition)
        if maybe_static(condition) is True or (self._shape_env.is_local(term) and self._shape_env.decided(term)):
            return
        if maybe_static(condition) is False and self._shape_env.nested:
            raise ModelRaisedError(reason)
        if self._shape_env.is_local(term) or (self._shape_env.nested and not hint(condition)):
            self._assert_term(term, reason)
        elif isinstance(term, sympy.Eq):
            self.matched |= term.free_symbols
            assume(condition)
        else:
            self._required.setdefault(term, reason)

    def restrictions(self) -> dict[Any, str]:
        """Each condition on the inputs' sizes that the graph needs, with its reason where one is known."""
        found = {guard.expr: "" for guard in self._shape_env.guards}
        found = {term: "" for guard in found for term in conjuncts(guard) if not only_avoids_zero_or_one(term)}
        current = {self._shape_env.replace(term): reason for term, reason in (found | self._required).items()}
        return {term: reason for term, reason in current.items() if term.free_symbols}

    def new_body(self) -> BodyScope:
        return BodyScope(self._builder.new_scope(), self._shape_env.nest())

    @contextmanager
    def body(self, resumed: BodyScope | None = None) -> Iterator[None]:
        body = resumed or self.new_body()
        outer, self.passed = self.passed, body.passed
        try:
            with self._builder.scope(body.nodes), self._shape_env.assuming(body.assumptions):
                yield
        finally:
            self.passed = outer

    def after(self, zeros: Sequence[ir.Value], value: ir.Value) -> ir.Value:
        """`value`, made to depend on the checks that output `zeros`, so that they run first."""
        build = self._builder
        if not zeros:
            return value
        zero = reduce(build.Add, zeros)
        if isinstance(value.type, ir.TensorType):
            return build.Expand(value, build.Add(build.Shape(value), zero))
        branches = {}
        for branch in ("then_branch", "else_branch"):  # only `If` can make a sequence or optional depend on a number
            with build.scope():
                branches[branch] = build.subgraph([], [value])
        assert value.type is not None
        return build.typed(value.type, "If", build.Equal(zero, 0), **branches)


def show(term: Any, names: Mapping[str, str]) -> str:
    """Formats a size, or a condition on sizes, using the axes' names."""
    text = f"{term.lhs} {term.rel_op} {term.rhs}" if isinstance(term, sympy.Rel) else str(term)
    text = re.sub(r"(\.\d+?)0+\b", r"\1", text)
    return re.sub(
        r"\b(?:s|u|zf|zuf)\d+\b",
        lambda match: names.get(match[0], match[0]),
        re.sub("Python|Float(?=[A-Z])|TruncTo|To(?=Float)", "", text),
    )
