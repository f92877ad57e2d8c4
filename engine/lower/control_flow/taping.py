"""Records a branch or loop as one step of the tape, with nested steps of its own.

The tape tracks a dynamic list through its *stack*: a tensor of all its items that is never computed, although its
gradient is. So the items must have the same shape, and the list may only be read and appended to.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.importer.interpreter.builtins import UNSET
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.control_flow.bodies import Subgraph
from engine.lower.control_flow.lattice import (
    AbstractValue,
    AnyList,
    AnyNumber,
    AnyTensor,
    Invariant,
    OneOf,
    Struct,
    walk,
)
from engine.lower.control_flow.packing import flatten_value, members
from engine.lower.control_flow.values import Choice, dynamic_list_of, narrowed
from engine.lower.rules.helpers import Size, primitive, wrap
from engine.lower.tracing.tape import OpenBody, Tape, TapeStep
from engine.lower.tracing.tracer import current
from engine.tensors.torch_arrays import onnx_dtype
from engine.torch_private import tree_leaves


@dataclass
class TapedBody:
    subgraph: Subgraph
    tape: Tape
    steps: list[TapeStep] = field(default_factory=list)
    entering: list[Tensor] = field(default_factory=list)
    """The carried tensors at the start of a loop iteration."""
    results: list[Tensor] = field(default_factory=list)


def taped(subgraph: Subgraph) -> TapedBody | None:
    return TapedBody(subgraph, tape) if (tape := current().tape) else None


@contextmanager
def collecting(body: TapedBody | None, inputs: Sequence[ir.Value] = ()) -> Iterator[None]:
    """Sends the steps recorded inside this context to `body` instead of the outer tape. A loop gives its `inputs`."""
    if body is None:
        yield
        return
    tape, is_enabled = body.tape, torch.is_grad_enabled()
    untracked = [] if body.entering else [x for x in inputs if x.dtype and x.dtype.is_floating_point()]
    tape.open_bodies.append(opened := OpenBody(tape.steps, body.entering, untracked))
    tape.steps = body.steps
    try:
        with torch.set_grad_enabled(is_enabled):  # restores the mode, also if the body raises
            yield
            if torch.is_grad_enabled() != is_enabled:
                raise UnsupportedError("it leaves grad mode changed, depending on the inputs")
    finally:
        tape.steps = tape.open_bodies.pop().outer_steps
        if inputs:
            tape.leaves = {leaf: data for leaf, data in tape.leaves.items() if leaf.created_at < opened.started}


def captured(bodies: Sequence[TapedBody]) -> list[Tensor]:
    """The tracked tensors that the bodies capture from the enclosing graph."""
    tape, steps = bodies[0].tape, [step for body in bodies for step in body.steps]
    own = set(map(tape.content, tree_leaves([[body.entering for body in bodies], [step.results for step in steps]])))
    used = tree_leaves([[body.results for body in bodies], [step.args for step in steps]])
    return [x for content, x in {tape.content(x): x for x in used if tape.tracks(x)}.items() if content not in own]


def carried_floats(abstracts: Iterable[AbstractValue], values: Iterable[Any]) -> Iterator[Tensor]:
    """The carried values that can have a gradient: floating-point tensors, and the stacks of lists."""
    for abstract, value in zip(abstracts, map(narrowed, values), strict=True):
        if not any(isinstance(part, AnyTensor) and part.dtype.is_floating_point for part in walk(abstract)):
            continue
        if value is UNSET and isinstance(abstract, AnyTensor):
            yield flatten_value(abstract, value)[0]
        elif value is UNSET or isinstance(value, Choice):
            raise UnsupportedError("what it carries is one of several values")
        elif isinstance(abstract, Struct):
            yield from carried_floats(abstract.items, members(abstract, value))
        elif isinstance(abstract, AnyList) and (stack := stack_of(value, abstract.item)) is not None:
            yield stack
        elif isinstance(abstract, AnyTensor):
            yield value


def flatten_with_stacks(abstracts: Sequence[AbstractValue], values: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    """`flatten_value` for the results of one side of a branch. Also gives the stacks of the lists among them."""
    tracer, flat, stacks = current(), [], []
    for abstract, value in zip(abstracts, map(narrowed, values), strict=True):
        items = value if isinstance(value, list) else []
        stack = stack_of(items, abstract.item) if isinstance(abstract, AnyList) else None
        stacks += [] if stack is None else [tracer.copy(stack)]
        with tracer.taping(None if stack is not None and items else tracer.tape):
            flat += flatten_value(abstract, value)
    return flat, stacks


def stacks_of(abstracts: Sequence[AbstractValue], values: Sequence[Any]) -> list[Tensor]:
    pairs = zip(abstracts, values, strict=True)
    stacks = (stack_of(value, abstract.item) for abstract, value in pairs if isinstance(abstract, AnyList))
    return [stack for stack in stacks if stack is not None]


def _has_one_shape(abstract: AbstractValue) -> bool:
    if not isinstance(abstract, AnyTensor) or abstract.dtype.is_complex:
        return False
    return all(isinstance(n, Invariant) for n in abstract.shape)


def is_stackable(abstract: AbstractValue) -> bool:
    """Whether its values from all iterations of a loop can be stacked."""
    return all(
        isinstance(part.item, AnyNumber | AnyTensor) if isinstance(part, AnyList) else _has_one_shape(part)
        for part in walk(abstract)
        if isinstance(part, AnyTensor | AnyList | OneOf)
    )


def stack_of(items: Any, item: AbstractValue) -> Tensor | None:
    """The list's stack. None if there is no tape, or if the items have no gradient or differ in shape."""
    if not (current().tape and isinstance(item, AnyTensor) and _has_one_shape(item) and item.dtype.is_floating_point):
        return None
    shape = [size.value for size in item.shape if isinstance(size, Invariant)]
    if (dynamic := dynamic_list_of(items)) is None:
        return torch.stack(list(items)) if items else _placeholder([0, *shape], item.dtype)
    if dynamic.stack is None:
        dynamic.stack = _placeholder([dynamic.length, *shape], item.dtype)
    return dynamic.stack


@primitive
def append_to_stack(stack: Tensor, item: Tensor) -> Tensor:
    return _placeholder([stack.shape[0] + 1, *item.shape], item.dtype)


def _placeholder(shape: list[Size], dtype: torch.dtype) -> Tensor:
    return wrap(current().builder.placeholder(onnx_dtype(dtype)), shape)
