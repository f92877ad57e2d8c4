"""In-place operators, as a functional call followed by a write that every alias sees."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from engine.importer.interpreter import operators
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.tracing.aliasing import Binding, Content, View, attach, binding_of
from engine.lower.tracing.registry import INVERSES
from engine.torch_private import Op, untraced

if TYPE_CHECKING:
    from engine.lower.tracing.tracer import Tracer


def read(tracer: Tracer, binding: Binding) -> Content:
    view = binding.view
    tracer.memory.check(binding)
    if view is not None and (source := read(tracer, view.parent)) is not binding.made_from:
        _refuse_if_in_doubt(view)
        tracer.memory.note(binding)
        binding.made_from = source
        with torch.set_grad_enabled(tracer.tape is not None):  # also where it is first read under `no_grad`
            binding.content = binding_of(_look(tracer, view, view.parent.tensor)).content
    return binding.content


def _refuse_if_in_doubt(view: View) -> None:
    if view.in_doubt:
        raise UnsupportedError("whether a write in place reaches a reshaped tensor depends on a branch or loop")


def _look(tracer: Tracer, view: View, tensor: Tensor) -> Tensor:
    result = tracer.apply(view.op, [tensor, *view.rest])
    return result if view.index is None else result[view.index]  # type: ignore[no-any-return]


def write(tracer: Tracer, binding: Binding, new: Tensor) -> None:
    """`new` has the shape and dtype of the tensor that it replaces."""
    new = tracer.copy(new)
    if (view := binding.view) is not None:
        _refuse_if_in_doubt(view)
        write(tracer, view.parent, _put_back(tracer, view, new))
        tracer.memory.note(binding)
        binding.made_from = view.parent.content
    else:
        tracer.memory.write(binding)
    binding.content = binding_of(new).content


def _put_back(tracer: Tracer, view: View, new: Tensor) -> Tensor:
    parent = view.parent.tensor
    if view.op in INVERSES:
        return INVERSES[view.op](parent, new, *view.rest)  # type: ignore[no-any-return]
    # Any view: the same view of each element's position tells where the new values belong.
    positions = torch.arange(math.prod(parent.shape)).reshape(parent.shape)
    binding_of(positions).layout = view.parent.layout
    binding_of(positions).view = None
    chosen = _look(tracer, view, positions)
    return parent.reshape(-1).scatter(0, chosen.reshape(-1), new.reshape(-1)).reshape(parent.shape)


def apply_in_place(tracer: Tracer, op: Op, args: list[Any]) -> Any:
    functional = operators.functional_form(op)
    assert functional is not None
    pairs = list(zip(operators.parameters(op), args, strict=True))
    targets = [arg for parameter, arg in pairs if parameter.written]
    operands = [arg for parameter, arg in pairs if not parameter.is_out]
    if torch.Tag.inplace_view in op.tags:
        refuse_if_outer(tracer, args[0])
        binding = binding_of(args[0])  # it keeps its old shape, for the views that were taken of it
        binding.tensor = attach(tracer.make(args[0].shape, args[0].dtype, Content()), binding)
        return become(args[0], tracer.apply(functional, [binding.tensor, *operands[1:]]))

    result = tracer.apply(functional, operands)
    results = list(result) if isinstance(result, tuple) else [result]
    is_out = len(operands) < len(args)
    for target, new in zip(targets, results[-len(targets) :], strict=True):
        if is_out and (target.ndim != new.ndim or 0 in [size for size in target.shape if isinstance(size, int)]):
            refuse_if_outer(tracer, target)
            become(target, new.to(target.dtype))
        else:
            with tracer.tape.writing(binding_of(target)) if tracer.tape else nullcontext():
                write(tracer, binding_of(target), new.to(target.dtype).reshape(target.shape))
    returned = results[: -len(targets)] or targets
    return returned[0] if len(returned) == 1 else tuple(returned)


def refuse_if_outer(tracer: Tracer, tensor: Tensor) -> None:
    if tracer.memory.is_outer(binding_of(tensor)):
        raise UnsupportedError(
            "it changes the shape of a tensor that the model keeps, or that a branch or loop was given"
        )


def become(tensor: Tensor, other: Tensor) -> Tensor:
    """Gives `tensor` the shape and data of `other`, as `unsqueeze_` and `resize_` do."""
    with untraced():
        tensor.data = other
    return attach(tensor, binding_of(other))
