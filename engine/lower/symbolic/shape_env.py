"""What is known about symbolic sizes and numbers at the current point of the trace.

PyTorch's `ShapeEnv` evaluates each condition on the example, and assumes that the answer holds everywhere. That is
right for the inputs' sizes. But what is learnt inside a branch holds only there, and a size that comes out of a branch
or loop has no example value. Such conditions are evaluated on a likely value, and asserted where they arise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import sympy

from engine.importer.interpreter.interpreter import UnsupportedError
from engine.torch_private import ShapeEnv, assume, expression, new_symbol

Symbols = dict[sympy.Basic, Any]


@dataclass
class Assumptions:
    """What holds in one branch or loop body, or at the top level."""

    conditions: list[Any] = field(default_factory=list)
    branch_symbols: frozenset[sympy.Basic] = frozenset()
    """The inputs' symbols that an enclosing branch tests."""
    likely: Symbols = field(default_factory=dict)
    """Values of symbols for which this branch is taken, if the example's values do not take it."""
    nested: bool = False


class ScopedShapeEnv(ShapeEnv):
    def __init__(self) -> None:
        self._here = Assumptions()
        super().__init__(specialize_zero_one=False, duck_shape=False)
        self.enforce: Callable[[Any], None]
        """Adds a run-time assert to the graph."""
        self.example: Symbols = {}
        """The inputs' symbols, with their values in the example."""
        self.other_branch_values: list[Symbols] = []
        """Other values of those symbols, each set of which takes a branch that the example does not."""
        self.may_be_one: set[sympy.Basic] = set()
        """Sizes that are 1 on some path, and so may broadcast."""
        self.guessed = 0
        """How many conditions have been evaluated on a likely value."""
        self._likely: Symbols = {}

    def _get_stack_summary(self, is_debug: bool = False, framework_loc: str | None = None) -> Any:
        """Leaves the caller's line out of PyTorch's logs. Finding it would import 400 modules of PyTorch's compiler."""
        return super()._get_stack_summary(is_debug, framework_loc or "graphferry")

    def input_number(self, example: float, *, is_size: bool) -> Any:
        number = new_symbol(self, example, is_size=is_size)
        self.example[expression(number)] = sympy.sympify(example)
        return number

    def computed_number(self, kind: type, *, natural: bool = False, likely: Any = None) -> Any:
        """A new symbol whose value is known only at run time. `natural` means that it is not negative."""
        create = {
            int: self.create_unbacked_symint,
            float: self.create_unbacked_symfloat,
            bool: self.create_unbacked_symbool,
        }
        with self.ignore_fresh_unbacked_symbols():
            number = create[kind]()  # type: ignore[operator]
        if natural:
            with self.assuming(Assumptions()):
                assume(number >= 0)
        if likely is not None and kind is not bool:
            self._likely[expression(number)] = sympy.sympify(likely)
        return number

    @property
    def nested(self) -> bool:
        return self._here.nested

    @property
    def prefer_deferred_runtime_asserts_over_guards(self) -> bool:
        """True inside a body, where the example does not show whether a `torch._check` can hold."""
        return self.nested

    def nest(self) -> Assumptions:
        return replace(self._here, conditions=[*self._here.conditions], nested=True)

    @contextmanager
    def assuming(self, assumptions: Assumptions) -> Iterator[None]:
        outer, self._here = self._here, assumptions
        try:
            yield
        finally:
            self._here = outer
            if assumptions.nested:  # a cached result would skip the asserts that it depends on
                self.fake_tensor_cache.clear()

    def learn(self, term: Any) -> None:
        self._here.conditions += conjuncts(term)

    def enter_branch(self, term: Any) -> None:
        """Assumes `term`, the condition of the branch being entered."""
        self.learn(term)
        self._here.branch_symbols |= term.free_symbols & self.example.keys()
        if self.likely(term) is sympy.false and (changed := next(self._satisfying(term), None)):
            self._here.likely = self._here.likely | changed
            if inputs := {symbol: value for symbol, value in self._here.likely.items() if symbol in self.example}:
                self.other_branch_values.append(inputs)

    def _satisfying(self, term: Any) -> Iterator[Symbols]:
        """Yields new values for one symbol of `term` that no current condition rules out."""
        values = [*term.atoms(sympy.Number), *map(self.likely, term.free_symbols)]
        near = {n for v in values if v is not None for n in (v, v + 1, v - 1, v + 2, 2 * v, v // 2)}
        candidates = sorted(near, key=lambda n: (float(n) < 2, float(n)))
        for symbol, n in product(sorted(term.free_symbols, key=str), candidates):
            is_valid = (n.is_Integer or not symbol.is_integer) and (n > 0 or not symbol.is_positive)
            if is_valid and all(self.likely(c, {symbol: n}) is not sympy.false for c in self._here.conditions):
                yield {symbol: n}

    def likely(self, term: Any, changed: Symbols | None = None) -> Any:
        """The likely value of `term`, or None if it has none."""
        try:
            value = term.xreplace(self.example | self._likely | self._here.likely | (changed or {}))
        except (ArithmeticError, AssertionError, TypeError):  # such as a remainder by zero
            return None
        return None if value.free_symbols else value

    def at_zero(self, term: Any, symbol: Any) -> int | None:
        """The value of `term` when `symbol` is 0, if that alone determines it."""
        try:
            value = term.xreplace({symbol: sympy.Integer(0)})
        except (ArithmeticError, AssertionError):
            return None
        return int(value) if value.is_Integer else None

    def is_local(self, term: Any) -> bool:
        """Whether what is learnt about `term` may hold only in the current body."""
        return any(symbol not in self.example or symbol in self._here.branch_symbols for symbol in term.free_symbols)

    def decided(self, term: Any) -> bool | None:
        """True or False if the condition is certain in the current body, otherwise None."""
        conditions = [self.replace(condition) for condition in self._here.conditions]
        term = self.replace(term)
        if term.free_symbols:
            truths = {sympy.Not(c): sympy.false for c in conditions} | dict.fromkeys(conditions, sympy.true)
            equal = {f.lhs: f.rhs for f in conditions if isinstance(f, sympy.Eq) and f.rhs.is_Number}
            term = term.xreplace(truths).xreplace(equal)
        try:
            value = self._maybe_evaluate_static(term) if term.free_symbols else term
        except AssertionError:  # PyTorch fails on a compound condition with a clause that is always true
            return None
        return None if value is None else bool(value)

    def allows(self, number: Any, value: int) -> bool:
        """Whether `number` may have this value here."""
        symbol = expression(number)
        if not symbol.is_Symbol:
            return self.decided(sympy.Eq(symbol, value)) is not False
        return all(c.xreplace({symbol: sympy.Integer(value)}) is not sympy.false for c in self._here.conditions)

    def evaluate_expr(self, orig_expr: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        term = self.replace(orig_expr)
        if not self.is_local(term) or self._suppress_guards_tls():
            return super().evaluate_expr(orig_expr, hint, *args, **kwargs)
        if not isinstance(term, sympy.logic.boolalg.Boolean) or term.is_Symbol:
            if term.free_symbols & self._here.likely.keys():
                raise UnsupportedError("it needs the very number that a branch tests")
            return super().evaluate_expr(orig_expr, hint, *args, **kwargs)
        if (holds := self.decided(term)) is not None:
            return sympy.sympify(holds)
        if kwargs.get("fallback_value") is not None or (value := self.likely(term)) is None:
            return super().evaluate_expr(orig_expr, hint, *args, **kwargs)
        self.guessed += 1
        if not only_avoids_zero_or_one(taken := term if value else sympy.Not(term)):
            self.enforce(taken)
        return value

    def guard_or_defer_runtime_assert(self, orig_expr: Any, msg: str, fx_node: Any = None) -> bool:  # type: ignore[override]
        """Called by `torch._check`, for a condition without which the operator fails."""
        term = self.replace(orig_expr)
        if (holds := self.decided(term)) is not None:
            return holds
        if not self.is_local(term) and self.likely(term) is sympy.true:
            return bool(self.evaluate_expr(term))
        if self.nested or self.likely(term) is not None:
            self.enforce(term)
        if self.nested and isinstance(term, sympy.Eq) and term.lhs.is_Symbol and term.rhs.is_Number:
            self._here.likely = self._here.likely | {term.lhs: term.rhs}
        return self.nested or super().guard_or_defer_runtime_assert(orig_expr, msg, fx_node)


def conjuncts(condition: Any) -> Iterator[Any]:
    yield from condition.args if isinstance(condition, sympy.And) else (condition,)


def only_avoids_zero_or_one(term: Any) -> bool:
    """Whether a guard only excludes sizes 0 and 1, and so can be dropped.

    PyTorch's shape code has shortcuts for these sizes, but its general path handles them too. Verification tries them.
    """
    if isinstance(term, sympy.Or):
        return any(map(only_avoids_zero_or_one, term.args))
    if isinstance(term, sympy.Ne):
        return bool({term.lhs, term.rhs} & {0, 1}) and not any(
            "Mod" in type(part).__name__ for part in sympy.preorder_traversal(term)
        )
    return isinstance(term, sympy.Rel) and term.rhs.is_Number and (term.rel_op, term.rhs) in ((">", 1), (">=", 2))
