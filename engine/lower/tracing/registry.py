"""Registers the function that converts each PyTorch operator, and the inverses of views and derivatives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from engine.importer.interpreter import operators
from engine.torch_private import Op

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    fold: bool
    tape_parts: bool = False


RULES: dict[Op, Rule] = {}
COMPLEX_RULES: dict[Op, Rule] = {}
QUANTISED_RULES: dict[Op, Rule] = {}
INVERSES: dict[Op, Callable[..., Any]] = {}
DERIVATIVES: dict[Any, Callable[..., Any]] = {}


def _register(
    table: dict[Op, Any], names: tuple[Any, ...], entry: Callable[[Any], Any] = lambda function: function
) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for name in names:
            op = operators.find(name) if isinstance(name, str) else name
            if op is None or op in table:
                raise LookupError(f"{name} is no operator, or already has a rule")
            table[op] = entry(function)
        return function

    return decorate


def rule(*names: str, fold: bool = True, tape_parts: bool = False) -> Callable[[Function], Function]:
    """Registers a rule for exact overloads, such as `add.Tensor`.

    The function takes the schema's arguments by position. It returns tensors, made with other PyTorch operators, or
    ONNX values, which get the shape and dtype of PyTorch's result. `NotImplemented` hands over to PyTorch's
    decomposition. With `fold=False`, the rule also runs when every argument is a constant. With `tape_parts=True`, the
    gradient is that of the calls that the rule makes, and the operator's own derivative is not used.
    """
    return _register(RULES, names, lambda function: Rule(function, fold, tape_parts))


def complex_rule(*names: str) -> Callable[[Function], Function]:
    """Like `rule`, for calls with a complex argument."""
    return _register(COMPLEX_RULES, names, lambda function: Rule(function, True))


def quantised_rule(*names: str) -> Callable[[Function], Function]:
    """Like `rule`, for calls with a quantised argument."""
    return _register(QUANTISED_RULES, names, lambda function: Rule(function, True))


def inverse(*names: str) -> Callable[[Function], Function]:
    """Registers `function(parent, new, *arguments)`: the parent after `new` is written to this view of it."""
    return _register(INVERSES, names)


def derivative(*calls: str | Callable[..., Any]) -> Callable[[Function], Function]:
    """Registers `function(upstream, needs_grad, *arguments)`, for operators or functions marked `primitive`.

    `upstream` has a gradient for each result, and `needs_grad` a flag for each argument. The function returns the
    arguments' gradients in order, at least up to the last one that is needed.
    """
    return _register(DERIVATIVES, calls)
