"""What each traced tensor holds, and how a write to a view reaches every tensor that shares its memory.

ONNX values never change. A write gives the tensor a new `Content`, and gives its parent one with the change put
back. Any other view of that parent is computed again when it is next read.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.importer.interpreter import operators
from engine.lower.tracing.side_effects import now
from engine.torch_private import Op, hint, same_storage, tree_map, untraced

_COPY_UNLESS_CONTIGUOUS = ("aten::reshape", "aten::contiguous", "aten::flatten")


@dataclass(eq=False)
class Content:
    """A tensor's data, in whichever forms are known."""

    value: ir.Value | None = None
    constant: Tensor | None = None
    number: Any = None
    """For a 0-d tensor that holds a size: traced files do their size arithmetic on these."""
    parts: tuple[Tensor, Tensor] | None = None
    """The real and imaginary parts of a complex tensor."""
    present: Tensor | None = None
    """For a nested tensor, which is held padded: which positions of its first two axes are real."""
    name: str | None = None


@dataclass(eq=False)
class View:
    parent: Binding
    op: Op
    rest: list[Any]
    """The operator's arguments after the tensor."""
    index: int | None
    """Which result, for an operator with several."""
    in_doubt: bool = False
    """Whether PyTorch might have made a copy instead."""


@dataclass(eq=False)
class Binding:
    tensor: Tensor
    content: Content
    layout: Tensor | None = None
    """A meta tensor with the strides that PyTorch would use in the example; None stands for contiguous.

    The traced tensors themselves are all contiguous, so that strides never restrict a free axis.
    """
    view: View | None = None
    made_from: Content | None = None
    """The parent's content when this view was last computed."""
    any_layout: bool = False
    """Whether its strides depend on the path through the program."""
    born: int = field(default_factory=now)

    def example_layout(self) -> Tensor:
        if self.layout is None:
            with untraced():
                self.layout = torch.empty(_in_example(list(self.tensor.shape)), dtype=self.tensor.dtype, device="meta")
        return self.layout

    def save(self) -> Any:
        return self.content, self.made_from

    def restore(self, saved: Any) -> None:
        self.content, self.made_from = saved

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
    rest = [binding_of(arg).example_layout() if isinstance(arg, Tensor) else _in_example(arg) for arg in args[1:]]
    layouts: list[Tensor | None]
    try:
        with untraced():
            found = operators.invoke(op, [source, *rest])
        layouts = list(found) if several else [found]
    except (RuntimeError, IndexError, ValueError):  # the stand-ins for data-dependent sizes did not fit
        layouts = [None] * len(results)
    for index, (result, layout) in enumerate(zip(results, layouts, strict=True)):
        binding = binding_of(result)
        binding.layout = layout
        if layout is None or same_storage(layout, source):
            in_doubt = parent.root.any_layout and operators.base_name(op) in _COPY_UNLESS_CONTIGUOUS
            binding.view = View(parent, op, args[1:], index if several else None, in_doubt)
            binding.made_from = parent.content


def inherit_layout(result: Tensor, args: list[Any]) -> None:
    """An element-wise result keeps the axis order of its first operand of that shape."""
    operands = (binding_of(arg).layout for arg in args if isinstance(arg, Tensor) and arg.ndim == result.ndim)
    layout = next(operands, None)
    if layout is not None and not layout.is_contiguous() and list(layout.shape) == _in_example(list(result.shape)):
        with untraced():
            binding_of(result).layout = torch.empty_like(layout, dtype=result.dtype)


def _in_example(numbers: Any) -> Any:
    def concrete(number: Any) -> Any:
        value = hint(number)
        return 2 if value is None and number is not None else value

    return tree_map(concrete, numbers)
