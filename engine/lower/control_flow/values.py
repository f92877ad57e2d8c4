"""The values that only a traced program has, besides fake tensors and symbolic numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
from torch import Tensor

from engine.importer.interpreter.builtins import UNSET
from engine.lower.tracing.tracer import current

if TYPE_CHECKING:
    from engine.lower.control_flow.lattice import Form


@dataclass(eq=False)
class Unknown:
    """What could not be traced. Without a reason, that has been reported already."""

    reason: str = ""


UNKNOWN = Unknown()
ABSENT = object()
"""An option for a dict's value: the dict does not have that key."""


@dataclass(eq=False)
class Choice:
    """One of several values that no single ONNX value can stand for, such as a tensor or None."""

    tag: Any
    """The position of the option that it is."""
    options: list[Any]

    def possible(self) -> list[tuple[int, Any]]:
        """The options that the enclosing branches and the assertions so far leave."""
        facts = current().shape_env
        pairs = [(tag, option) for tag, option in enumerate(self.options) if option is not UNSET]
        return [(tag, option) for tag, option in pairs if facts.allows(self.tag, tag)] or [(0, UNSET)]

    def among(self, branch: Callable[..., Sequence[Any]], use: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
        """`use(option)`, through one `branch(condition, then, otherwise)` after another."""

        def chain(options: list[tuple[int, Any]]) -> Sequence[Any]:
            (tag, first), *rest = options
            return branch(self.tag == tag, lambda: use(first), lambda: chain(rest)) if rest else use(first)

        return chain(self.possible())


def narrowed(value: Any) -> Any:
    while isinstance(value, Choice) and len(possible := value.possible()) == 1:
        value = possible[0][1]
    return value


@dataclass(eq=False)
class Many:
    """The items of a list whose length only the running graph knows.

    Such a list is still a Python list, which holds just this, so that every name for it sees it change.
    """

    item: Form
    length: Any
    columns: list[ir.Value]
    """An ONNX sequence for each of the item's parts."""
    stack: Tensor | None = None
    """What a tape follows in its place."""

    def __eq__(self, other: object) -> bool:
        if other is not self:  # code that takes the list for an ordinary one must not get an answer
            raise TypeError("a list of varying length cannot be compared")
        return True

    __hash__ = object.__hash__


def many_of(value: Any) -> Many | None:
    return value[0] if type(value) is list and value and isinstance(value[0], Many) else None
