"""The kinds of value that exist only during tracing, besides fake tensors and symbolic numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
from torch import Tensor

from engine.importer.interpreter.builtins import UNSET
from engine.lower.tracing.side_effects import tick
from engine.lower.tracing.tracer import current

if TYPE_CHECKING:
    from engine.lower.control_flow.lattice import AbstractValue


@dataclass(eq=False)
class Unknown:
    """A value that could not be traced. An empty `reason` means that the failure has already been reported."""

    reason: str = ""


UNKNOWN = Unknown()
ABSENT = object()
"""The option of a `Choice` in a dict that means that the key is missing."""


@dataclass(frozen=True)
class SymbolicKey:
    """A dict's key that is known only at run time: a number, or text with `...` in place of each of its numbers."""

    text: str | None
    terms: tuple[Any, ...]
    numbers: tuple[Any, ...] = field(compare=False)


@dataclass(eq=False)
class Choice:
    """One of several values that no single ONNX value can represent, such as a tensor or None."""

    tag: Any
    """The index of the selected option, usually symbolic."""
    options: list[Any]

    def possible(self) -> list[tuple[int, Any]]:
        """The options, with their tags, that the enclosing branches and earlier asserts have not ruled out."""
        shape_env = current().shape_env
        pairs = [(tag, option) for tag, option in enumerate(self.options) if option is not UNSET]
        return [(tag, option) for tag, option in pairs if shape_env.allows(self.tag, tag)] or [(0, UNSET)]

    def dispatch(self, branch: Callable[..., Sequence[Any]], use: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
        """Calls `use` on the selected option, through a chain of `branch(condition, then, otherwise)` calls."""

        def chain(options: list[tuple[int, Any]]) -> Sequence[Any]:
            (tag, first), *rest = options
            return branch(self.tag == tag, lambda: use(first), lambda: chain(rest)) if rest else use(first)

        return chain(self.possible())


def narrowed(value: Any) -> Any:
    """Unwraps a `Choice` that has only one possible option left."""
    while isinstance(value, Choice) and len(possible := value.possible()) == 1:
        value = possible[0][1]
    return value


@dataclass(eq=False)
class DynamicList:
    """The items of a list whose length is known only at run time.

    Such a list is still a Python list, with this object as its only element, so that all its aliases see a mutation.
    """

    item: AbstractValue
    length: Any
    sequences: list[ir.Value]
    """An ONNX sequence for each of the item's parts."""
    stack: Tensor | None = None
    """The tensor that the tape tracks in place of the list (see `taping`)."""
    created_at: int = field(default_factory=tick)

    def __eq__(self, other: object) -> bool:
        if other is not self:  # code that mistakes it for an ordinary list must fail
            raise TypeError("a list of varying length cannot be compared")
        return True

    __hash__ = object.__hash__


def dynamic_list_of(value: Any) -> DynamicList | None:
    return value[0] if type(value) is list and value and isinstance(value[0], DynamicList) else None
