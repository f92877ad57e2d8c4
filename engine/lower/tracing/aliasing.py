"""Tracks the data of each traced tensor, and which tensors are views of which.

ONNX values are immutable, so a write gives the tensor a new `TensorData`, and gives its parent one with the change
scattered back. Any other view of that parent is recomputed when it is next read.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.importer.interpreter import operators
from engine.lower.tracing.side_effects import tick
from engine.torch_private import Op, hint, same_storage, tree_map, untraced

_COPY_UNLESS_CONTIGUOUS = ("aten::reshape", "aten::contiguous", "aten::flatten")


@dataclass(eq=False)
class TensorData:
    """A tensor's data, in whichever representations are known."""

    value: ir.Value | None = None
    constant: Tensor | None = None
    number: Any = None
    """The symbolic value of a 0-d tensor that holds a size. Traced files do size arithmetic on such tensors."""
    parts: tuple[Tensor, Tensor] | None = None
    """The real and imaginary parts of a complex tensor."""
    present: Tensor | None = None
    """For a nested tensor, which is stored padded: a mask over its first two axes that is false for padding."""
    name: str | None = None


@dataclass(eq=False)
class View:
    """The operator call that derives a view from its parent."""

    parent: Binding
    op: Op
    rest: list[Any]
    """The operator's arguments after the tensor."""
    index: int | None
    """Which of the operator's results this is, if it has several."""
    maybe_copy: bool = False
    """Whether PyTorch might have made a copy instead."""


@dataclass(eq=False)
class Binding:
    """The tracer's record of one tensor."""

    tensor: Tensor
    content: TensorData
    layout: Tensor | None = None
    """A meta tensor with the strides that PyTorch would use for the example. None means contiguous.

    The traced tensors themselves are all contiguous, so that strides never constrain a dynamic axis.
    """
    view: View | None = None
    parent_content: TensorData | None = None
    """The parent's content when this view was last computed."""
    any_layout: bool = False
    """Whether its strides depend on which branches were taken."""
    created_at: int = field(default_factory=tick)

    def example_layout(self) -> Tensor:
        if self.layout is None:
            with untraced():
                self.layout = torch.empty(_hints(list(self.tensor.shape)), dtype=self.tensor.dtype, device="meta")
        return self.layout

    def save(self) -> Any:
        return self.content, self.parent_content

    def restore(self, saved: Any) -> None:
        self.content, self.parent_content = saved

    @property
    def root(self) -> Binding:
        return self.view.parent.root if self.view else self


def binding_of(tensor: Tensor) -> Binding:
    binding: Binding = tensor.binding  # type: ignore[attr-defined]
    return binding


def attach(tensor: Tensor, binding: Binding) -> Tensor:
    tensor.binding = binding  # type: ignore[attr-defined]
    return tensor


def link_views(op: Op, args: list[Any], results: list[Tensor], several: bool) -> None:
    """Makes `results` views of the first argument, unless PyTorch would have copied (as `reshape` may)."""
    parent = binding_of(args[0])
    source = parent.example_layout()
    rest = [binding_of(arg).example_layout() if isinstance(arg, Tensor) else _hints(arg) for arg in args[1:]]
    layouts: list[Tensor | None]
    try:
        with untraced():
            found = operators.invoke(op, [source, *rest])
        layouts = list(found) if several else [found]
    except (RuntimeError, IndexError, ValueError):  # the placeholder values of data-dependent sizes did not fit
        layouts = [None] * len(results)
    for index, (result, layout) in enumerate(zip(results, layouts, strict=True)):
        binding = binding_of(result)
        binding.layout = layout
        if layout is None or same_storage(layout, source):
            maybe_copy = parent.root.any_layout and operators.base_name(op) in _COPY_UNLESS_CONTIGUOUS
            binding.view = View(parent, op, args[1:], index if several else None, maybe_copy)
            binding.parent_content = parent.content


def inherit_layout(result: Tensor, args: list[Any]) -> None:
    """Gives an element-wise result the memory layout of its first operand of the same rank, as PyTorch does."""
    operands = (binding_of(arg).layout for arg in args if isinstance(arg, Tensor) and arg.ndim == result.ndim)
    layout = next(operands, None)
    if layout is not None and not layout.is_contiguous() and list(layout.shape) == _hints(list(result.shape)):
        with untraced():
            binding_of(result).layout = torch.empty_like(layout, dtype=result.dtype)


def _hints(numbers: Any) -> Any:
    def concrete(number: Any) -> Any:
        value = hint(number)
        return 2 if value is None and number is not None else value

    return tree_map(concrete, numbers)
