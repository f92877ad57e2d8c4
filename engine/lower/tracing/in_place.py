"""Functionalises in-place operators: each becomes its out-of-place form and a write that every alias sees."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from engine.importer.interpreter import operators
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.tracing.aliasing import Binding, TensorData, View, attach, binding_of
from engine.lower.tracing.registry import INVERSES
from engine.torch_private import Op, untraced

if TYPE_CHECKING:
    from engine.lower.tracing.tracer import Tracer


def read(tracer: Tracer, binding: Binding) -> TensorData:
    """The tensor's current data. A view whose parent has been written to is recomputed first."""
    view = binding.view
    tracer.mutations.check(binding)
    if view is not None and (source := read(tracer, view.parent)) is not binding.parent_content:
        _refuse_if_maybe_copy(view)
        tracer.mutations.save_outer(binding)
        binding.parent_content = source
        with torch.set_grad_enabled(tracer.tape is not None):  # also where it is first read under `no_grad`
            binding.content = binding_of(_apply_view(tracer, view, view.parent.tensor)).content
        if tracer.tape and binding in tracer.tape.leaves:  # as after `x.detach().requires_grad_()`
            tracer.tape.require_grad(binding.tensor)
    return binding.content


def _refuse_if_maybe_copy(view: View) -> None:
    if view.maybe_copy:
        raise UnsupportedError("whether a write in place reaches a reshaped tensor depends on a branch or loop")


def _apply_view(tracer: Tracer, view: View, tensor: Tensor) -> Tensor:
    result = tracer.apply(view.op, [tensor, *view.rest])
    return result if view.index is None else result[view.index]  # type: ignore[no-any-return]


def write(tracer: Tracer, binding: Binding, new: Tensor) -> None:
    """Replaces the data of a tensor, and of its parents, with `new`, which has the same shape and dtype."""
    new = tracer.copy(new)
    if (view := binding.view) is not None:
        _refuse_if_maybe_copy(view)
        write(tracer, view.parent, _scatter_back(tracer, view, new))
        tracer.mutations.save_outer(binding)
        binding.parent_content = view.parent.content
    else:
        tracer.mutations.write(binding)
    binding.content = binding_of(new).content


def _scatter_back(tracer: Tracer, view: View, new: Tensor) -> Tensor:
    """The view's parent after `new` has been written to the view."""
    parent = view.parent.tensor
    if view.op in INVERSES:
        return INVERSES[view.op](parent, new, *view.rest)  # type: ignore[no-any-return]
    # Generic case: the same view of a tensor of element indices tells where the new values go.
    positions = torch.arange(math.prod(parent.shape)).reshape(parent.shape)
    binding_of(positions).layout = view.parent.layout
    binding_of(positions).view = None
    chosen = _apply_view(tracer, view, positions)
    return parent.reshape(-1).scatter(0, chosen.reshape(-1), new.reshape(-1)).reshape(parent.shape)


def apply_in_place(tracer: Tracer, op: Op, args: list[Any]) -> Any:
    functional = operators.functional_form(op)
    assert functional is not None
    pairs = list(zip(operators.parameters(op), args, strict=True))
    targets = [arg for parameter, arg in pairs if parameter.written]
    operands = [arg for parameter, arg in pairs if not parameter.is_out]
    if torch.Tag.inplace_view in op.tags:
        refuse_if_outer(tracer, args[0])
        binding = binding_of(args[0])  # keeps the old shape, for the views that were taken of it
        binding.tensor = attach(tracer.make(args[0].shape, args[0].dtype, TensorData()), binding)
        return rebind(args[0], tracer.apply(functional, [binding.tensor, *operands[1:]]))

    result = tracer.apply(functional, operands)
    results = list(result) if isinstance(result, tuple) else [result]
    is_out = len(operands) < len(args)
    for target, new in zip(targets, results[-len(targets) :], strict=True):
        if is_out and (target.ndim != new.ndim or 0 in [size for size in target.shape if isinstance(size, int)]):
            refuse_if_outer(tracer, target)
            rebind(target, new.to(target.dtype))
        else:
            with tracer.tape.writing(binding_of(target)) if tracer.tape else nullcontext():
                write(tracer, binding_of(target), new.to(target.dtype).reshape(target.shape))
    returned = results[: -len(targets)] or targets
    return returned[0] if len(returned) == 1 else tuple(returned)


def refuse_if_outer(tracer: Tracer, tensor: Tensor) -> None:
    if tracer.mutations.is_outer(binding_of(tensor)):
        raise UnsupportedError(
            "it changes the shape of a tensor that the model keeps, or that a branch or loop was given"
        )


def rebind(tensor: Tensor, other: Tensor) -> Tensor:
    """Gives `tensor` the shape and data of `other`, as `unsqueeze_` and `resize_` do."""
    with untraced():
        tensor.data = other
    return attach(tensor, binding_of(other))
