"""Outlines what a pickle holds by following its opcodes, without importing, calling or constructing anything."""

from __future__ import annotations

import pickletools
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

_MARK = object()
_MAX_SEARCHED = 16
_MAKE_OBJECT = ("REDUCE", "NEWOBJ", "NEWOBJ_EX")


@dataclass(eq=False)
class Pickled:
    """A placeholder for an object that the pickle would construct."""

    constructor: str = ""
    """The class or function that would construct it."""
    items: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def is_tensor(self) -> bool:
        return self.constructor.startswith("torch.") and "._rebuild" in self.constructor

    @property
    def is_module(self) -> bool:
        return "_modules" in self.attributes or self.constructor.startswith("torch.nn.")

    @property
    def has_tensors(self) -> bool:
        return any(part.is_tensor for part in self.parts().values())

    def parts(self) -> dict[str, Pickled]:
        return {key: value for key, value in self.items.items() if isinstance(value, Pickled)}

    def models(self) -> dict[tuple[str, ...], Pickled]:
        """The modules and state dicts in the first two levels of its items, by key path."""
        near: dict[tuple[str, ...], Pickled] = {(key,): part for key, part in self.parts().items()}
        first = list(near.items())[:_MAX_SEARCHED]
        far = {(*keys, key): inner for keys, part in first for key, inner in list(part.parts().items())[:_MAX_SEARCHED]}
        return {keys: part for keys, part in (dict(first) | far).items() if part.is_module or part.has_tensors}


def outline(file: IO[bytes]) -> Pickled:
    """Reads one pickle. If it is damaged, returns the outermost object as far as it was read."""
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
    return next((value for value in stack if isinstance(value, Pickled)), Pickled())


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
        return Pickled(argument.replace(" ", "."))
    if name == "STACK_GLOBAL":
        return Pickled(".".join(part for part in operands if isinstance(part, str)))
    if name.startswith("TUPLE") or name == "BINPERSID":  # the legacy format wraps each module's class in these
        return next((part for part in operands if isinstance(part, Pickled)), None)
    if not isinstance(first, Pickled):
        return Pickled("dict") if name.endswith("DICT") else argument
    if name in _MAKE_OBJECT:
        return Pickled(first.constructor)
    if name.startswith("SETITEM"):
        pairs = zip(operands[1::2], operands[2::2], strict=False)
        first.items.update((key, value) for key, value in pairs if isinstance(key, str))
    elif name == "BUILD":
        first.attributes = operands[1].items if isinstance(operands[1], Pickled) else {}
    else:
        return None
    return first
