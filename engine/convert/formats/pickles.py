"""Tells what a pickle holds by following its opcodes. Nothing is imported, called or built."""

from __future__ import annotations

import pickletools
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

_MARK = object()
_MOST_SEARCHED = 16
_MAKE_OBJECT = ("REDUCE", "NEWOBJ", "NEWOBJ_EX")


@dataclass(eq=False)
class Sketch:
    """Stands for an object."""

    maker: str = ""
    """The class or function that would make it."""
    items: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def is_tensor(self) -> bool:
        return self.maker.startswith("torch.") and "._rebuild" in self.maker

    @property
    def is_module(self) -> bool:
        return "_modules" in self.attributes or self.maker.startswith("torch.nn.")

    @property
    def has_tensors(self) -> bool:
        return any(part.is_tensor for part in self.parts().values())

    def parts(self) -> dict[str, Sketch]:
        return {key: value for key, value in self.items.items() if isinstance(value, Sketch)}

    def models(self) -> dict[tuple[str, ...], Sketch]:
        """The modules and the dicts of tensors among its items, and among theirs, by the keys that lead to each."""
        near: dict[tuple[str, ...], Sketch] = {(key,): part for key, part in self.parts().items()}
        first = list(near.items())[:_MOST_SEARCHED]
        far = {
            (*keys, key): inner for keys, part in first for key, inner in list(part.parts().items())[:_MOST_SEARCHED]
        }
        return {keys: part for keys, part in (dict(first) | far).items() if part.is_module or part.has_tensors}


def sketch(file: IO[bytes]) -> Sketch:
    """Reads one pickle. Of a damaged one, it gives the outermost object as far as it was read."""
    stack: list[Any] = []
    memo: dict[Any, Any] = {}
    with suppress(ValueError, IndexError, KeyError):
        for opcode, argument, _ in pickletools.genops(file):
            if opcode.name == "STOP":
                break
            if opcode.name.endswith("PUT") or opcode.name == "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif opcode.name.endswith("GET"):
                stack.append(memo[argument])
            else:
                operands = _pop(stack, opcode.stack_before)
                stack += [_result(opcode.name, argument, operands)] * len(opcode.stack_after)
    return next((value for value in stack if isinstance(value, Sketch)), Sketch())


def _pop(stack: list[Any], taken: list[pickletools.StackObject]) -> list[Any]:
    operands, count = [], len(taken)
    if pickletools.markobject in taken:
        count = taken.index(pickletools.markobject)
        while (value := stack.pop()) is not _MARK:
            operands.append(value)
    operands += [stack.pop() for _ in range(count)]
    return operands[::-1]


def _result(name: str, argument: Any, operands: list[Any]) -> Any:
    first = operands[0] if operands else None
    if name == "MARK":
        return _MARK
    if name == "GLOBAL":
        return Sketch(argument.replace(" ", "."))
    if name == "STACK_GLOBAL":
        return Sketch(".".join(part for part in operands if isinstance(part, str)))
    if name.startswith("TUPLE") or name == "BINPERSID":  # the legacy format wraps each module's class in these
        return next((part for part in operands if isinstance(part, Sketch)), None)
    if not isinstance(first, Sketch):
        return Sketch("dict") if name.endswith("DICT") else argument
    if name in _MAKE_OBJECT:
        return Sketch(first.maker)
    if name.startswith("SETITEM"):
        pairs = zip(operands[1::2], operands[2::2], strict=False)
        first.items.update((key, value) for key, value in pairs if isinstance(key, str))
    elif name == "BUILD":
        first.attributes = operands[1].items if isinstance(operands[1], Sketch) else {}
    else:
        return None
    return first
