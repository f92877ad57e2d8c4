"""Looks up PyTorch operators, and calls them with one positional argument for each entry of their schema."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from engine.torch_private import Op

# TorchScript passes these enums as integers, which index the tuples below.
DTYPES = (
    torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64,
    torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32,
    torch.bfloat16,
)  # fmt: skip
_ENUMS: dict[str, Sequence[Any]] = {
    "ScalarType": DTYPES,
    "Layout": (torch.strided, torch.sparse_coo),
    "MemoryFormat": (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d),
}
CPU = torch.device("cpu")
OWN_OVERLOAD = "graphferry"
"""The overload under which we implement an extension's operator. It takes the place of the default one."""


@dataclass(frozen=True)
class SchemaParameter:
    name: str
    type: str
    default: Any
    keyword_only: bool
    written: bool
    is_out: bool
    length: int | None

    def coerce(self, value: Any) -> Any:
        if type(value) is int and 0 <= value < len(choices := _ENUMS.get(self.type, ())):
            return choices[value]
        if self.type == "Device" and value is not None:
            return CPU
        if self.length and isinstance(value, int | torch.SymInt):
            return [value] * self.length
        return value


def find(name: str) -> Op | None:
    """The operator named `aten::add.Tensor`; `aten::` may be left out."""
    namespace, _, rest = name.rpartition("::")
    base, _, overload = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace or "aten"), base, None)
    own = None if overload or namespace in ("", "aten") else getattr(packet, OWN_OVERLOAD, None)
    op: Op | None = own or getattr(packet, overload or "default", None)
    return op


def base_name(op: Op) -> str:
    return str(op._schema.name)


@cache
def parameters(op: Op) -> tuple[SchemaParameter, ...]:
    return tuple(
        SchemaParameter(
            name=argument.name,
            type=str(argument.real_type).removeprefix("Optional[").removesuffix("]"),
            default=argument.default_value,
            keyword_only=argument.kwarg_only,
            written=bool(argument.alias_info and argument.alias_info.is_write),
            is_out=argument.is_out,
            length=argument.N,  # type: ignore[attr-defined]
        )
        for argument in op._schema.arguments
    )


def bind(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [
        parameter.coerce(args[i] if i < len(args) else kwargs.get(parameter.name, parameter.default))
        for i, parameter in enumerate(parameters(op))
    ]


def invoke(op: Op, args: Sequence[Any], function: Callable[..., Any] | None = None) -> Any:
    """Calls `op`, or a `function` with its signature. Keywords at their default are left out."""
    pairs = list(zip(parameters(op), args, strict=True))
    keywords = {
        p.name: value
        for p, value in pairs
        if p.keyword_only and value is not None and not (type(value) in (bool, int, float, str) and value == p.default)
    }
    return (function or op)(*[value for p, value in pairs if not p.keyword_only], **keywords)


@cache
def is_view(op: Op) -> bool:
    return any(result.alias_info and not result.alias_info.is_write for result in op._schema.returns)


@cache
def shares_memory(op: Op) -> bool:
    """Whether a result may be an argument, or a view or an item of one."""
    return any(result.alias_info for result in op._schema.returns)


@cache
def is_random(op: Op) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


@cache
def functional_form(op: Op) -> Op | None:
    """The operator that returns what `op` writes: `add` for `add_` and for `add.out`."""
    namespace, _, name = base_name(op).partition("::")
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    wanted = [p.type for p in parameters(op) if not p.is_out]
    for candidate in (f"{stem}_functional", stem):
        packet = getattr(getattr(torch.ops, namespace), candidate, None)
        for overload in packet.overloads() if packet else ():
            other: Op = getattr(packet, overload)
            if [p.type for p in parameters(other)] == wanted and not any(p.written for p in parameters(other)):
                return other
    return None
