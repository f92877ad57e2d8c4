"""Conditions that the graph relies on, enforced inside the graph.

ONNX has no assert. A check is a `Reshape` that cannot be done when the condition fails, which every provider
reports. Its node name carries the message, so the downloaded file refuses the same inputs as the service does.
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
from engine.lower.symbolic.shape_env import Assumptions, Facts, conjuncts, only_avoids_zero_or_one
from engine.lower.symbolic.sizes import Sizes, settle
from engine.torch_private import assume, expression, hint


@dataclass
class Body:
    """The scope of an `If` or `Loop` body. It has its own checks, and must tie them to a result of its own."""

    nodes: NodeScope
    assumptions: Assumptions
    passed: list[ir.Value] = field(default_factory=list)


class Checks:
    def __init__(self, builder: Builder, sizes: Sizes, facts: Facts) -> None:
        self._builder = builder
        self._sizes = sizes
        self._facts = facts
        self._required: dict[Any, str] = {}
        self.matched: set[Any] = set()
        """The symbols that an operator itself needs to equal something, such as a layer's width."""
        self.passed: list[ir.Value] = []
        """A zero from each check so far. The outputs are made to depend on these."""
        self.assertions: set[ir.Value] = set()
        """The zeros of the model's own assertions."""
        self.reordered = False
        """Whether nodes were made to wait for later ones, so that the graph needs sorting."""
        self.locate: Callable[[str], str] = str
        facts.enforce = lambda term: self._assert_term(term, self.locate("the sizes here do not fit the operator"))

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

    def _assert_term(self, term: Any, message: str) -> None:
        self.assert_value(self._sizes.compute(term), message)
        self._facts.learn(term)

    def assert_number(self, condition: Any, message: str) -> None:
        """The model's own assertion, on sizes or on a number read from a tensor."""
        term = expression(condition)
        if (holds := self._facts.decided(term)) is not None:
            if not holds:
                raise ModelRaisedError(message)
        elif hint(condition) and not self._facts.nested and all(isinstance(t, sympy.Eq) for t in conjuncts(term)):
            for equation in conjuncts(term):
                self._facts.evaluate_expr(equation)  # it fixes or ties axes, which the signature then shows
        else:
            self._assert_term(term, message)
            self.assertions.add(self.passed[-1])

    def require(self, condition: Any, reason: str) -> None:
        """Restricts the graph, or the body that is open, to sizes for which `condition` holds."""
        term = expression(condition)
        if settle(condition) is True or (self._facts.is_local(term) and self._facts.decided(term)):
            return
        if settle(condition) is False and self._facts.nested:
            raise ModelRaisedError(reason)
        if self._facts.is_local(term) or (self._facts.nested and not hint(condition)):
            self._assert_term(term, reason)
        elif isinstance(term, sympy.Eq):
            self.matched |= term.free_symbols
            assume(condition)
        else:
            self._required.setdefault(term, reason)

    def restrictions(self) -> dict[Any, str]:
        """Each condition on the inputs' sizes that the graph needs, with its reason where one is known."""
        found = {guard.expr: "" for guard in self._facts.guards}
        found = {term: "" for guard in found for term in conjuncts(guard) if not only_avoids_zero_or_one(term)}
        settled = {self._facts.replace(term): reason for term, reason in (found | self._required).items()}
        return {term: reason for term, reason in settled.items() if term.free_symbols}

    def new_body(self) -> Body:
        return Body(self._builder.new_scope(), self._facts.nest())

    @contextmanager
    def body(self, resumed: Body | None = None) -> Iterator[None]:
        body = resumed or self.new_body()
        outer, self.passed = self.passed, body.passed
        try:
            with self._builder.scope(body.nodes), self._facts.assuming(body.assumptions):
                yield
        finally:
            self.passed = outer

    def after(self, zeros: Sequence[ir.Value], value: ir.Value) -> ir.Value:
        """`value`, but computed only once the checks that give these zeros have passed."""
        build = self._builder
        if not zeros:
            return value
        zero = reduce(build.Add, zeros)
        if isinstance(value.type, ir.TensorType):
            return build.Expand(value, build.Add(build.Shape(value), zero))
        sides = {}
        for side in ("then_branch", "else_branch"):  # no other node takes a sequence or an optional, and a number
            with build.scope():
                sides[side] = build.subgraph([], [value])
        assert value.type is not None
        return build.typed(value.type, "If", build.Equal(zero, 0), **sides)


def show(term: Any, names: Mapping[str, str]) -> str:
    """A size or a condition on sizes, with the axes' names."""
    text = f"{term.lhs} {term.rel_op} {term.rhs}" if isinstance(term, sympy.Rel) else str(term)
    text = re.sub(r"(\.\d+?)0+\b", r"\1", text)
    return re.sub(
        r"\b(?:s|u|zf|zuf)\d+\b",
        lambda match: names.get(match[0], match[0]),
        re.sub("Python|Float(?=[A-Z])|TruncTo|To(?=Float)", "", text),
    )
