"""What is known of symbolic sizes and numbers, at the point of the program that is being traced.

PyTorch's shape code settles each question by the example, and takes the answer to hold everywhere. That is right for
the inputs' sizes. But what one side of a branch learns must stay inside it, and a size that comes out of a branch or
loop has no value in the example. Such questions are settled here by a likely value, and checked where they arise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import sympy

from engine.importer.interpreter.interpreter import UnsupportedError
from engine.torch_private import ShapeEnv, assume, expression, new_symbol

Symbols = dict[sympy.Basic, Any]


@dataclass
class Assumptions:
    holding: list[Any] = field(default_factory=list)
    contested: frozenset[sympy.Basic] = frozenset()
    """The inputs' symbols that an enclosing branch tests."""
    likely: Symbols = field(default_factory=dict)
    """Values for which this side is taken, where the example's are not."""
    nested: bool = False


class Facts(ShapeEnv):
    def __init__(self) -> None:
        self._here = Assumptions()
        super().__init__(specialize_zero_one=False, duck_shape=False)
        self.enforce: Callable[[Any], None]
        """Puts a check into the graph."""
        self.example: Symbols = {}
        """The inputs' symbols, with their values."""
        self.other_sides: list[Symbols] = []
        """Other values for them, with which a branch goes the other way."""
        self.may_be_one: set[sympy.Basic] = set()
        """Sizes that are 1 on some path, and so may broadcast."""
        self.guessed = 0
        self._likely: Symbols = {}

    def input_number(self, example: float, *, is_size: bool) -> Any:
        number = new_symbol(self, example, is_size=is_size)
        self.example[expression(number)] = sympy.sympify(example)
        return number

    def computed_number(self, kind: type, *, natural: bool = False, likely: Any = None) -> Any:
        """A number that only the running graph knows."""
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
        """Inside a body, the example says nothing about whether a `torch._check` can hold."""
        return self.nested

    def nest(self) -> Assumptions:
        return replace(self._here, holding=[*self._here.holding], nested=True)

    @contextmanager
    def assuming(self, assumptions: Assumptions) -> Iterator[None]:
        outer, self._here = self._here, assumptions
        try:
            yield
        finally:
            self._here = outer
            if assumptions.nested:  # a remembered result would skip the checks that it needs
                self.fake_tensor_cache.clear()

    def learn(self, term: Any) -> None:
        self._here.holding += conjuncts(term)

    def suppose(self, term: Any) -> None:
        """Enters the side of a branch on which `term` holds."""
        self.learn(term)
        self._here.contested |= term.free_symbols & self.example.keys()
        if self.likely(term) is sympy.false and (changed := next(self._satisfying(term), None)):
            self._here.likely = self._here.likely | changed
            if inputs := {symbol: value for symbol, value in self._here.likely.items() if symbol in self.example}:
                self.other_sides.append(inputs)

    def _satisfying(self, term: Any) -> Iterator[Symbols]:
        values = [*term.atoms(sympy.Number), *map(self.likely, term.free_symbols)]
        near = sorted(
            {n for v in values for n in (v, v + 1, v - 1, v + 2, 2 * v, v // 2)}, key=lambda n: (float(n) < 2, float(n))
        )
        for symbol in sorted(term.free_symbols, key=str):
            for value in (
                n for n in near if (n.is_Integer or not symbol.is_integer) and (n > 0 or not symbol.is_positive)
            ):
                if all(self.likely(fact, {symbol: value}) is not sympy.false for fact in self._here.holding):
                    yield {symbol: value}

    def likely(self, term: Any, changed: Symbols | None = None) -> Any:
        """Its likely value, or None."""
        try:
            value = term.xreplace(self.example | self._likely | self._here.likely | (changed or {}))
        except (ArithmeticError, AssertionError, TypeError):  # such as a remainder by zero
            return None
        return None if value.free_symbols else value

    def at_zero(self, term: Any, symbol: Any) -> int | None:
        """The value of `term` where that size is 0, if that alone settles it."""
        try:
            value = term.xreplace({symbol: sympy.Integer(0)})
        except (ArithmeticError, AssertionError):
            return None
        return int(value) if value.is_Integer else None

    def is_local(self, term: Any) -> bool:
        """Whether what is learnt of `term` may hold only here."""
        return any(symbol not in self.example or symbol in self._here.contested for symbol in term.free_symbols)

    def decided(self, term: Any) -> bool | None:
        """Whether a condition is sure to hold here, or sure not to. None where it depends."""
        holding = [self.replace(fact) for fact in self._here.holding]
        term = self.replace(term)
        if term.free_symbols:
            truths = {sympy.Not(fact): sympy.false for fact in holding} | dict.fromkeys(holding, sympy.true)
            equal = {f.lhs: f.rhs for f in holding if isinstance(f, sympy.Eq) and f.rhs.is_Number}
            term = term.xreplace(truths).xreplace(equal)
        value = self._maybe_evaluate_static(term) if term.free_symbols else term
        return None if value is None else bool(value)

    def allows(self, number: Any, value: int) -> bool:
        """Whether `number` may have this value here."""
        symbol = expression(number)
        if not symbol.is_Symbol:
            return self.decided(sympy.Eq(symbol, value)) is not False
        return all(fact.xreplace({symbol: sympy.Integer(value)}) is not sympy.false for fact in self._here.holding)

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
        """What `torch._check` calls, for a condition without which the operator fails."""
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
    """PyTorch's shape code has shortcuts for sizes 0 and 1, which the general path computes as well.

    Verification tries those sizes.
    """
    if isinstance(term, sympy.Or):
        return any(map(only_avoids_zero_or_one, term.args))
    if isinstance(term, sympy.Ne):
        return bool({term.lhs, term.rhs} & {0, 1}) and not any(
            "Mod" in type(part).__name__ for part in sympy.preorder_traversal(term)
        )
    return isinstance(term, sympy.Rel) and term.rhs.is_Number and (term.rel_op, term.rhs) in ((">", 1), (">=", 2))
