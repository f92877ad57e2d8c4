"""TorchScript's operators on numbers, strings and containers, written so that sizes can stay symbolic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from engine.importer.interpreter.operators import CPU, DTYPES
from engine.importer.ir.autograd import AUTOGRAD_CALLS
from engine.torch_private import FakeTensor

aten = torch.ops.aten
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
UNSET = object()
"""The value of a variable on a path that never reads it, such as after an early return."""


class ModelRaisedError(Exception):
    """The model's own `raise` or `assert`."""


def _raise(message: str, _kind: str | None = None) -> None:
    raise ModelRaisedError(message)


def _item(value: Any) -> Any:
    return aten._local_scalar_dense(value) if isinstance(value, Tensor) else value


def _to_int(value: Any) -> Any:
    value = _item(value)
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else torch.sym_int(value)


def _to_float(value: Any) -> Any:
    value = _item(value)
    return torch.sym_float(_to_int(value) if isinstance(value, torch.SymBool) else value)


def _to_bool(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _item(value.to(torch.bool))
    return value if isinstance(value, bool | torch.SymBool) else value != 0


def _equal(a: Any, b: Any) -> Any:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and reduce(operator.and_, map(_equal, a, b), True)
    if all(isinstance(each, bool | torch.SymBool) for each in (a, b)):  # sympy cannot compare truth values with `==`
        return (a & b) | (torch.sym_not(a) & torch.sym_not(b))
    return a == b


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: reduce(pick, values[0] if len(values) == 1 else values)


def _number_dtype(value: Any, floats: torch.dtype) -> torch.dtype:
    if isinstance(value, bool | torch.SymBool):
        return torch.bool
    if isinstance(value, complex):
        return floats.to_complex()
    return torch.int64 if isinstance(value, int | torch.SymInt) else floats


def _tensor(data: Any, dtype: int | None = None, *_: Any) -> Tensor:
    if isinstance(data, Tensor):
        return data if dtype is None else data.to(DTYPES[dtype])
    flat, shape = [data], []
    while flat and isinstance(flat[0], list):
        shape.append(len(flat[0]))
        flat = [item for row in flat for item in row]
    kind = _number_dtype(flat[0] if flat else 0.0, torch.float32) if dtype is None else DTYPES[dtype]
    if not any(isinstance(item, SYMBOLIC) for item in flat):
        return torch.tensor(data, dtype=kind)
    items = [aten.scalar_tensor(item, dtype=kind) for item in flat]
    return torch.stack(items).reshape(shape) if shape else items[0]


def _new_tensor(data: Any, dtype: int | None = None, _device: Any = None, requires_grad: bool = False) -> Tensor:
    tensor = _tensor(data, dtype)
    return tensor.requires_grad_() if requires_grad and not isinstance(tensor, FakeTensor) else tensor


def _to_list(tensor: Tensor, *_: Any) -> Any:
    return [_to_list(row) for row in tensor.unbind()] if tensor.ndim else _item(tensor)


def _to(tensor: Tensor, *rest: Any) -> Tensor:
    dtype, copy = (rest[-3] if len(rest) > 2 else None), rest[-1]
    return tensor.to(tensor.dtype if dtype is None else DTYPES[dtype], copy=copy)


class PartialText(str):
    """A string with `...` in place of a value known only at run time. It may be a message, or a dict's key."""

    numbers: tuple[Any, ...] = ()
    """Those values that are integers."""


def _joined(*texts: str) -> str:
    if not (partial := [text for text in texts if isinstance(text, PartialText)]):
        return "".join(texts)
    joined = PartialText("".join(texts))
    joined.numbers = tuple(number for text in partial for number in text.numbers)
    return joined


def _format(template: str, *values: Any) -> str:
    first, *rest = template.split("{}")
    pairs = zip(map(_show, values), rest, strict=False)
    marker = PartialText() if isinstance(template, PartialText) else ""
    return _joined(marker, first, *(text for pair in pairs for text in pair))


def _show(value: Any) -> str:
    if isinstance(value, list | tuple):
        return _joined("[", *[text for item in value for text in (", ", _show(item))][1:], "]")
    if isinstance(value, str):
        return value
    if isinstance(value, int | float | torch.device | None):
        return str(value)
    text = PartialText("...")
    text.numbers = (value,) if isinstance(value, torch.SymInt) else ()
    return text


def rounded_once(result: Any) -> Any:
    """Stops sympy from regrouping `n * 0.7 * 0.1` as `n * 0.07`, which rounds differently. Division is a barrier."""
    return result / 1.0 if isinstance(result, torch.SymFloat) else result


def _add(a: Any, b: Any) -> Any:
    return _joined(a, b) if isinstance(a, str) else rounded_once(a + b)


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _set_item(container: Any, key: Any, value: Any) -> Any:
    container[key] = value
    return container


def _range_length(start: Any, stop: Any, step: Any) -> Any:
    return torch.sym_max(0, (stop - start + step - 1) // step if step > 0 else (start - stop - step - 1) // -step)


def _rounded(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: value if isinstance(value, int | torch.SymInt) else function(value)


def _size(tensor: Tensor, dim: int | None = None) -> Any:
    return list(tensor.shape) if dim is None else tensor.shape[dim]


def _same(value: Any, *_: Any) -> Any:
    return value


def _never(*_: Any) -> bool:
    return False


def _ignore(*_: Any) -> None:
    return None


BUILTINS: dict[str, Callable[..., Any]] = {
    # Numbers
    "aten::add": _add,
    "aten::sub": lambda a, b: rounded_once(a - b),
    "aten::mul": lambda a, b: rounded_once(a * b),
    "aten::div": operator.truediv,
    "aten::floordiv": operator.floordiv,
    "aten::remainder": operator.mod,
    "aten::pow": lambda a, b: _to_float(a) ** b,
    "aten::neg": operator.neg,
    "aten::sqrt": lambda value: torch.sym_sqrt(_to_float(value)),
    "aten::floor": _rounded(math.floor),
    "aten::ceil": _rounded(math.ceil),
    "prim::abs": abs,
    "prim::min": _extreme(torch.sym_min),
    "prim::max": _extreme(torch.sym_max),
    "aten::sum": sum,
    "aten::eq": _equal,
    "aten::ne": lambda a, b: torch.sym_not(_equal(a, b)),
    "aten::lt": operator.lt,
    "aten::le": operator.le,
    "aten::gt": operator.gt,
    "aten::ge": operator.ge,
    "aten::__and__": operator.and_,
    "aten::__or__": operator.or_,
    "aten::__not__": torch.sym_not,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::all": lambda values: reduce(operator.and_, map(_to_bool, values), True),
    "aten::any": lambda values: reduce(operator.or_, map(_to_bool, values), False),
    "aten::__range_length": _range_length,
    "aten::__derive_index": lambda index, start, step: start + index * step,
    # Between numbers and tensors
    "aten::Int": _to_int,
    "aten::IntImplicit": _to_int,
    "aten::Float": _to_float,
    "aten::FloatImplicit": _to_float,
    "aten::Bool": _to_bool,
    "aten::ScalarImplicit": _item,
    "prim::NumToTensor": lambda value: aten.scalar_tensor(value, dtype=_number_dtype(value, torch.float64)),
    "aten::tensor": _new_tensor,
    "aten::as_tensor": _tensor,
    "prim::tolist": _to_list,
    "aten::to": _to,
    "aten::cpu": _same,
    "aten::cuda": _same,
    "prim::data": lambda tensor: tensor.detach(),
    # Containers and strings
    "prim::ListConstruct": lambda *items: list(items),
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": _set_item,
    "aten::Delete": operator.delitem,
    "aten::__contains__": lambda items, item: (
        reduce(operator.or_, (_equal(item, other) for other in items), False)
        if isinstance(items, list)
        else item in items
    ),
    "aten::len": lambda items: items.shape[0] if isinstance(items, Tensor) else len(items),
    "aten::slice": lambda items, start, stop, step: items[start:stop:step],
    "aten::list": list,
    "aten::dict": dict,
    "aten::append": _append,
    "aten::add_": operator.iadd,
    "aten::extend": list.extend,
    "aten::insert": list.insert,
    "aten::reverse": list.reverse,
    "aten::pop": lambda items, *key: items.pop(*key),
    "aten::copy": lambda items: items.copy(),
    "aten::clear": lambda items: items.clear(),
    "aten::keys": list,
    "aten::values": lambda items: list(items.values()),
    "aten::items": lambda items: list(items.items()),
    "aten::get": dict.get,
    "aten::setdefault": dict.setdefault,
    "aten::update": dict.update,
    "aten::list_with_default": _same,
    "aten::format": _format,
    "aten::str": _show,
    # The language
    "prim::EnumValue": lambda member: member.value,
    "prim::EnumName": lambda member: member.name,
    "aten::wait": _same,
    "prim::unchecked_cast": _same,
    "prim::unchecked_unwrap_optional": _same,
    "aten::_unwrap_optional": _same,
    "prim::Uninitialized": lambda: UNSET,
    "prim::RaiseException": _raise,
    "prim::Print": _ignore,
    "aten::warn": _ignore,
    "aten::is_grad_enabled": torch.is_grad_enabled,
    "aten::set_grad_enabled": torch.set_grad_enabled,
    **AUTOGRAD_CALLS,
    "aten::is_autocast_enabled": _never,
    "aten::is_autocast_cpu_enabled": _never,
    "aten::is_scripting": lambda: True,
}

PROPERTIES: dict[str, Callable[..., Any]] = {
    "aten::size": _size,
    "aten::sym_size": _size,
    "aten::sym_numel": lambda tensor: math.prod(tensor.shape),
    "prim::shape": _size,
    "aten::dim": lambda tensor: tensor.ndim,
    "aten::numel": lambda tensor: math.prod(tensor.shape),
    "aten::item": _item,
    "aten::is_nonzero": _to_bool,
    "aten::is_floating_point": lambda tensor: tensor.dtype.is_floating_point,
    "aten::is_complex": lambda tensor: tensor.dtype.is_complex,
    "aten::element_size": lambda tensor: tensor.dtype.itemsize,
    "prim::dtype": lambda tensor: DTYPES.index(tensor.dtype),
    "prim::device": lambda _: CPU,
    "prim::layout": lambda _: 0,
    "prim::is_cpu": lambda _: True,
    "prim::is_cuda": _never,
    "prim::is_nested": _never,
    "prim::is_sparse": _never,
    "prim::is_quantized": _never,
    "prim::is_mkldnn": _never,
    "prim::is_meta": _never,
    "prim::requires_grad": lambda tensor: tensor.requires_grad,
}
"""Queries about a tensor. These take precedence over a PyTorch operator of the same name."""


def _interpolate(x: Tensor, size: Any, scale: Any, mode: str, corners: Any, recompute: Any, *_: Any) -> Tensor:
    """A scripted `F.interpolate` from PyTorch 1.5 or earlier, which by default recomputed its scale from the sizes."""
    recompute = None if scale is None else recompute is not False
    return torch.nn.functional.interpolate(x, size, scale, mode, corners, recompute)


OVERRIDES: dict[str, Callable[..., Any]] = {"aten::__interpolate": _interpolate}
"""Replacements for nodes that cannot be run as they are, by kind. These take precedence over everything else."""
