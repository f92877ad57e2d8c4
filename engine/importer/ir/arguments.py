"""The arguments of a model's method, as its file declares them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Type:
    kind: str
    """`Tensor`, `int`, `float`, `bool`, `str`, `Optional`, `List`, `Tuple`, `Dict`, `Union`, `Any` or `Class`."""
    text: str
    parts: tuple[Type, ...] = ()
    fields: tuple[str, ...] = ()
    """The field names of a named tuple or a class."""

    @property
    def is_text(self) -> bool:
        """Whether it is a string or a list of strings, which may be optional."""
        if self.kind == "Optional":
            return self.parts[0].is_text
        return (self.parts[0] if self.kind == "List" else self).kind == "str"


@dataclass(frozen=True)
class Argument:
    name: str
    type: Type
    has_default: bool = False
    default: Any = None
    recorded: Any = None
    """The value that the model was traced with, if the file records it. Its tensors may be meta tensors."""


def show_call(method: str, arguments: Sequence[Argument]) -> str:
    return f"{method}({', '.join(f'{argument.name}: {argument.type.text}' for argument in arguments)})"
