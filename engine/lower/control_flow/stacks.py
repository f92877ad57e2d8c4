"""How a tape follows a list of varying length: by its *stack*, a tensor of its items that is never computed.

Only the stack's gradient is. So the items must have one shape, and the list may only be read and appended to.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from engine.lower.control_flow.lattice import Dense, Form, Number, OneOf, Repeated, Same, walk
from engine.lower.control_flow.values import many_of
from engine.lower.rules.helpers import Size, primitive, wrap
from engine.lower.tracing.tracer import current
from engine.tensors.torch_arrays import onnx_dtype


def has_one_shape(form: Form) -> bool:
    return isinstance(form, Dense) and not form.dtype.is_complex and all(isinstance(n, Same) for n in form.shape)


def is_steady(form: Form) -> bool:
    """Whether the values that it has in all the rounds of a loop can be stacked."""
    return all(
        isinstance(part.item, Number | Dense) if isinstance(part, Repeated) else has_one_shape(part)
        for part in walk(form)
        if isinstance(part, Dense | Repeated | OneOf)
    )


def stack_of(items: Any, item: Form) -> Tensor | None:
    """None without a tape, and for items that have no gradient or no one shape."""
    if not current().tape or not has_one_shape(item):
        return None
    assert isinstance(item, Dense)
    shape = [size.value for size in item.shape if isinstance(size, Same)]
    if not item.dtype.is_floating_point:
        return None
    if (many := many_of(items)) is None:
        return torch.stack(list(items)) if items else _blank([0, *shape], item.dtype)
    if many.stack is None:
        many.stack = _blank([many.length, *shape], item.dtype)
    return many.stack


@primitive
def with_item(stack: Tensor, item: Tensor) -> Tensor:
    return _blank([stack.shape[0] + 1, *item.shape], item.dtype)


def _blank(shape: list[Size], dtype: torch.dtype) -> Tensor:
    return wrap(current().builder.placeholder(onnx_dtype(dtype)), shape)
