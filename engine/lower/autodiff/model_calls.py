"""The backward pass for a model's own call to `torch.autograd.grad` or `backward()`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.graph.builder import RANDOM_OPS
from engine.graph.dependencies import dependencies
from engine.importer.interpreter.interpreter import Origin, UnsupportedError
from engine.lower.autodiff.backward import backpropagate
from engine.lower.control_flow.branches import trace_if
from engine.lower.control_flow.loops import trace_loop
from engine.lower.rules.helpers import Scalar, as_tensor, aten, expect, is_static, known, same_size
from engine.lower.tracing.aliasing import Binding, TensorData
from engine.lower.tracing.tape import Tape, TapeStep
from engine.lower.tracing.tracer import current
from engine.torch_private import tree_leaves

_Found = dict[TensorData, Tensor]
_Reader = Callable[[_Found], Tensor | None]
"""Gives one input's gradient, from those that the backward pass found."""
_MERGED = "it differentiates by a tensor that comes out of a branch or loop, together with others that it may affect"


def gradients(
    tape: Tape, outputs: Sequence[Tensor], inputs: Sequence[Binding], upstream: Sequence[Any], create_graph: Scalar
) -> list[Tensor | None]:
    """The gradient of each input, or None if no output depends on it. Without `upstream`, the outputs are scalars."""
    tracer = current()
    origin = tracer.origin
    seeds = [(y, _upstream(y, given)) for y, given in zip(outputs, upstream or [None] * len(outputs), strict=True)]
    tape.refresh(seeds)
    _check_iterations(tape, outputs, inputs)
    plan = _Plan(tape, outputs)
    readers = [plan.reader(binding) for binding in inputs]
    try:
        with tracer.taping(None if known(create_graph == 0) else tape), torch.enable_grad():
            found = backpropagate(tape, plan.steps, seeds, _refuse, only=plan.wanted)
            results = [_returned(read(found), create_graph) for read in readers]
    finally:
        tracer.set_origin(origin)
    drawn_again = _dependencies(results) - _dependencies(tree_leaves(seeds))
    if any((node := value.producer()) and node.op_type in RANDOM_OPS for value in drawn_again):
        raise UnsupportedError("its gradient goes through a random draw (for dropout, save the model after eval())")
    return results


class _Plan:
    """The steps to go back through, and the data whose gradients make up those of the inputs."""

    def __init__(self, tape: Tape, outputs: Sequence[Tensor]) -> None:
        self._tape, self._outputs = tape, outputs
        self.steps = tape.steps_so_far()
        self.wanted: set[TensorData] = set()

    def reader(self, binding: Binding) -> _Reader:
        """A write under `no_grad` gives a leaf new data, whose gradient flows on to the data that it began with."""
        first = self._tape.leaves.get(binding, binding.content)
        read = self._reader(binding.content)
        if first is binding.content:
            return read
        self.wanted.add(first)
        return lambda found: found[first] if first in found else read(found)

    def _reader(self, content: TensorData) -> _Reader:
        self._tape.check_complete(content)
        self.wanted.add(content)
        if (made := self._merged_at(self.steps, content)) is None:
            return lambda found: found.get(content)
        position, index = made
        step = self.steps[position]
        if self._contents([step.args, step.results]) & self._used_besides(step) <= {content}:
            return lambda found: found.get(content)
        if step.call is trace_loop:
            raise UnsupportedError(_MERGED)
        return self._branch_reader(position, index)

    def _branch_reader(self, position: int, index: int) -> _Reader:
        """The result of a branch is the very tensor that one side gave, so that tensor's other uses count too."""
        tape, step = self._tape, self.steps[position]
        (condition, bodies, *captured), result = step.args, step.results[index]
        inner = tape.watch(torch.zeros_like(result))  # gets the gradient of a tensor that was made inside a side
        self.wanted.add(tape.content(inner))
        sides, outer = [], []
        for is_taken, body in zip((condition, torch.sym_not(condition)), bodies, strict=True):
            given, steps = body.results[index], body.steps
            if tape.content(given) in self._contents(captured):
                if not all(known(a == b) for a, b in zip(given.shape, result.shape, strict=True)):
                    raise UnsupportedError(_MERGED)
                outer.append((is_taken, tape.content(given)))
            elif self._merged_at(steps, tape.content(given)):
                raise UnsupportedError(_MERGED)
            else:
                steps = [TapeStep(aten.clone.default, [inner, None], [given], step.origin), *steps]
            sides.append(replace(body, steps=steps))
        self.steps[position] = replace(step, args=[condition, sides, *captured, inner])
        readers = [(is_taken, self._reader(content)) for is_taken, content in outer]

        def read(found: _Found) -> Tensor | None:
            total = found.get(tape.content(inner))
            for is_taken, read_outer in readers:
                if total is not None and (gradient := read_outer(found)) is not None:
                    total = torch.where(as_tensor(is_taken, torch.bool), gradient, total)
            return total

        return read

    def _merged_at(self, steps: Sequence[TapeStep], content: TensorData) -> tuple[int, int] | None:
        """The position of the branch or loop that gives `content`, and which of its results that is."""
        merges = ((position, step) for position, step in enumerate(steps) if step.call in (trace_if, trace_loop))
        places = (
            (at, i) for at, step in merges for i, y in enumerate(step.results) if self._tape.content(y) is content
        )
        return next(places, None)

    def _used_besides(self, step: TapeStep) -> set[TensorData]:
        return self._contents([list(self._outputs), *(other.args for other in self.steps if other is not step)])

    def _contents(self, structure: Any) -> set[TensorData]:
        return {self._tape.content(leaf) for leaf in tree_leaves(structure) if self._tape.tracks(leaf)}


def _upstream(output: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        expect(math.prod(output.shape) == 1, "grad can be implicitly created only for scalar outputs")
        return torch.ones_like(output)
    if given.ndim != output.ndim:
        return given.sum_to_size(output.shape)
    for own, other in zip(given.shape, output.shape, strict=True):
        if not known(other == 1):
            same_size(own, other)
    summed = [axis for axis, size in enumerate(output.shape) if known(size == 1) and not known(given.shape[axis] == 1)]
    return given.sum(summed, keepdim=True) if summed else given


def _returned(gradient: Tensor | None, create_graph: Scalar) -> Tensor | None:
    if gradient is None:
        return None
    if not is_static(create_graph):
        return torch.where(as_tensor(create_graph, torch.bool), gradient, gradient.detach())
    return current().copy(gradient)


def _refuse(origin: Origin, error: Exception) -> None:
    reason = str(error).partition("\n")[0] or "its derivative is not converted"
    raise UnsupportedError(f"its gradient goes through {origin}: {reason}") from error


def _dependencies(tensors: Iterable[Tensor | None]) -> set[ir.Value]:
    with current().taping(None):
        return dependencies([current().value(tensor) for tensor in tensors if tensor is not None])


def _check_iterations(tape: Tape, outputs: Sequence[Tensor], inputs: Sequence[Binding]) -> None:
    """Inside a loop, the tape has the steps of only one iteration."""
    for body in tape.open_bodies:
        earlier = [binding.content for binding in inputs if binding.created_at < body.started]
        if not earlier or not (body.tracked or body.untracked):
            continue
        tracked = _history(tape, outputs).intersection(map(tape.content, body.tracked))
        untracked = _dependencies(outputs).intersection(body.untracked)
        if any(tracked - {content} or untracked - {content.value} for content in earlier):
            raise UnsupportedError("its gradient goes back through earlier iterations of the loop that it is in")


def _history(tape: Tape, outputs: Sequence[Tensor]) -> set[TensorData]:
    """Everything that the gradient of `outputs` may reach."""
    found = set(map(tape.content, outputs))
    for step in reversed(tape.steps_so_far()):
        if not found.isdisjoint(map(tape.content, step.results)):
            found.update(map(tape.content, filter(tape.tracks, tree_leaves(step.args))))
    return found
