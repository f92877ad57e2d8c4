"""Walks a tape in reverse, and traces each step's derivative like any other PyTorch code."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.importer.interpreter import operators
from engine.importer.interpreter.interpreter import Origin, UnsupportedError
from engine.lower.rules.helpers import aten, known, like, primitive
from engine.lower.tracing.aliasing import TensorData
from engine.lower.tracing.quantised import is_quantised
from engine.lower.tracing.registry import DERIVATIVES, RULES
from engine.lower.tracing.tape import Tape, TapeStep
from engine.lower.tracing.tracer import current
from engine.torch_private import (
    GuardOnDataDependentSymNode,
    enable_python_dispatcher,
    expression,
    tree_leaves,
    tree_map,
)

Gradients = Sequence[Tensor | None]
"""None stands for a gradient of zero."""
ErrorReporter = Callable[[Origin, Exception], None]
_QUANTISED = re.compile(r"quantized|fbgemm")
_BY_RULE = re.compile(
    r"::_?conv|avg_pool|upsample|grid_sampler|affine_grid|::(batch|instance|group|rms)_norm|attention|transformer"
    r"|::(lstm|gru|rnn_\w+)\.|_sequence|::_?pad|_pad\dd|embedding_bag|::copy$|dist|rrelu|nested|padded"
)
"""Operators differentiated through their rules' calls. Their backward kernels have no conversion, or fix axes."""
_USUAL_SIZE = 7
HAS_BODIES: set[Any] = set()
"""The steps whose derivative is itself an `If` or a `Loop`, which no tape records."""


class NoDerivativeError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("PyTorch has no derivative for it")


def vjp(
    function: Callable[..., Any], args: Sequence[Any], sources: Sequence[Tensor], upstream: Gradients
) -> list[Tensor | None]:
    """The gradients of `sources`, which are among `args`, given one for each tensor that `function(*args)` returns."""
    tape = current().tape or Tape(current())  # for a second derivative, the outer tape must see these calls too
    own = {id(source): current().copy(source) for source in sources}
    for source in sources:
        if tape.tracks(source):
            tape.pass_gradient(own[id(source)], source)
        else:
            tape.watch(own[id(source)])
    watched, first = [tape.content(own[id(source)]) for source in sources], len(tape.steps)
    with tape.recording():
        results = _tensors(function(*tree_map(lambda leaf: own.get(id(leaf), leaf), list(args))))
    found = backpropagate(tape, tape.steps[first:], zip(results, upstream, strict=True), only=watched)
    return list(map(found.get, watched))


def backpropagate(
    tape: Tape,
    steps: Sequence[TapeStep],
    seeds: Iterable[tuple[Tensor, Tensor | None]],
    report: ErrorReporter | None = None,
    only: Collection[TensorData] | None = None,
) -> dict[TensorData, Tensor]:
    """The gradients of the tracked tensors in `steps`, or `only` of some and of what is computed from those.

    With `report`, a failing step is reported and the pass continues.
    """
    found: dict[TensorData, Tensor] = {}
    wanted = None if only is None else _downstream(tape, steps, only)

    def is_wanted(leaf: Any) -> bool:
        return tape.tracks(leaf) and (wanted is None or tape.content(leaf) in wanted)

    def add(tensor: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and is_wanted(tensor):
            content, gradient = tape.content(tensor), _fitted(gradient, tensor)
            found[content] = found[content] + gradient if content in found else gradient

    for tensor, gradient in seeds:
        add(tensor, gradient)
    for step in reversed(steps):
        upstream = [found.get(tape.content(result)) for result in step.results]
        if all(gradient is None for gradient in upstream):
            continue
        current().set_origin(step.origin)
        leaves = tree_leaves(step.args)
        positions = [position for position, leaf in enumerate(leaves) if is_wanted(leaf)]
        sources = [leaves[position] for position in positions]
        try:
            gradients = _taped_backward(step, positions, step.args, upstream) if sources else []
            for source, gradient in zip(sources, gradients, strict=True):
                add(source, gradient)
        except MemoryError:
            raise
        except Exception as error:
            if report is None or (origin := current().origin) is None:
                raise
            report(origin, error)
            for source in sources:
                add(source, source)
    return found


def _downstream(tape: Tape, steps: Sequence[TapeStep], contents: Collection[TensorData]) -> set[TensorData]:
    found = set(contents)
    for step in steps:
        if any(tape.tracks(arg) and tape.content(arg) in found for arg in tree_leaves(step.args)):
            found.update(map(tape.content, step.results))
    return found


def or_zeros(gradients: Gradients, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.zeros_like(t) if gradient is None else gradient for gradient, t in zip(gradients, tensors, strict=True)
    ]


def _fitted(gradient: Tensor, tensor: Tensor) -> Tensor:
    """Gives `gradient` the dtype and symbols of `tensor`. A data-dependent size gets a new symbol each time."""
    gradient = gradient.to(tensor.dtype)
    if all(known(a == b) for a, b in zip(gradient.shape, tensor.shape, strict=True)):
        return gradient
    with current().taping(None):
        resized = like(current().value(gradient), tensor)
    if tape := current().tape:
        tape.pass_gradient(resized, gradient)
    return resized


@primitive
def _taped_backward(step: TapeStep, positions: list[int], args: list[Any], upstream: Gradients) -> Gradients:
    """With `create_graph`, a step's backward is one step of the tape, which adds nothing until it is needed."""
    gradients = _step_backward(replace(step, args=args), positions, upstream)
    return [None if gradient is None else current().copy(gradient) for gradient in gradients]


def _twice(step: TapeStep, sources: list[Tensor], later: Gradients) -> Gradients:
    """Differentiates a step that `_taped_backward` recorded."""
    if step.args[0].call in HAS_BODIES:
        raise UnsupportedError("a second derivative through a branch, a loop or a recurrent layer is not converted")

    def once(first: TapeStep, positions: list[int], args: list[Any], upstream: Gradients) -> Gradients:
        return _step_backward(replace(first, args=args), positions, upstream)

    return vjp(once, step.args, sources, later)


def _step_backward(step: TapeStep, positions: list[int], upstream: Gradients) -> Gradients:
    """The gradients of the tensors at `positions` among the leaves of the step's arguments."""
    call, args = step.call, step.args
    sources = [leaf for position, leaf in enumerate(tree_leaves(args)) if position in positions]
    if call is _taped_backward:
        return _twice(step, sources, upstream)
    if call in DERIVATIVES:
        needs_grad = [any(arg is source for source in sources) for arg in args]
        if sum(needs_grad) < len(sources):
            raise UnsupportedError("its gradient for these arguments is not converted")
        gradients = DERIVATIVES[call](upstream, needs_grad, *args)
        return [gradients[position] for position, is_needed in enumerate(needs_grad) if is_needed]
    if _QUANTISED.search(call.name()) or any(map(is_quantised, tree_leaves([args, step.results]))):
        raise NoDerivativeError
    if call is aten.layer_norm.default and current().tape:  # its backward kernel takes statistics with no derivative
        return vjp(_layer_norm, args, sources, upstream)
    if call in RULES and _BY_RULE.search(call.name()):
        return vjp(partial(_convert_on_tape, call), args, sources, upstream)
    try:
        return _by_autograd(call, args, sources, upstream)
    except NoDerivativeError:
        raise
    except Exception as error:
        try:  # PyTorch's backward kernel has no conversion, but the calls that the forward rule makes may have one
            return vjp(partial(_convert_on_tape, call), args, sources, upstream)
        except Exception:
            if isinstance(error, GuardOnDataDependentSymNode):
                return _at_usual_sizes(partial(_by_autograd, call, args, sources, upstream), args, error)
            raise error from None


def _at_usual_sizes(run: Callable[[], Gradients], args: list[Any], error: Exception) -> Gradients:
    """Retries a formula that has a shortcut for size 1, as that of `mm` does, on sizes that depend on data."""
    shape_env, checks = current().shape_env, current().checks.passed
    symbols = {symbol for x in _tensors(args) for size in x.shape for symbol in expression(size).free_symbols}
    usual = {symbol: expression(_USUAL_SIZE) for symbol in symbols if shape_env.likely(symbol) is None}
    here, count = shape_env.nest(), len(checks)
    with shape_env.assuming(replace(here, likely=here.likely | usual, nested=shape_env.nested)):
        gradients = run()
    if len(checks) > count:  # it relied on more than that the sizes are not 1
        raise error
    return gradients


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float, *_: Any) -> Tensor:
    result = torch.rms_norm(x - x.mean(list(range(-len(shape), 0)), keepdim=True), shape, weight, eps)
    return result if bias is None else result + bias


def _convert_on_tape(op: Any, *args: Any) -> Any:
    with current().calling(op):
        return current().convert(op, list(args))


def _by_autograd(op: Any, args: list[Any], sources: list[Tensor], upstream: Gradients) -> Gradients:
    """Retraces the call with autograd on. The builder reuses the nodes that it has already made."""
    tracer = current()
    saving = tracer.tape.following_detach() if tracer.tape else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), enable_python_dispatcher(), saving:
        copies = {id(leaf): tracer.copy(leaf) for leaf in _tensors(args)}
        leaves = [copies[id(source)].requires_grad_() for source in sources]
        results = _tensors(operators.invoke(op, tree_map(lambda leaf: copies.get(id(leaf), leaf), args)))
        pairs = [
            (result, tracer.copy(_fitted(gradient, result)))
            for result, gradient in zip(results, upstream, strict=True)
            if gradient is not None and result.requires_grad
        ]
        if not pairs:
            return [None] * len(sources)
        outputs, gradients = zip(*pairs, strict=True)
        try:
            found = torch.autograd.grad(outputs, leaves, gradients, create_graph=bool(tracer.tape), allow_unused=True)
        except RuntimeError as error:
            if "derivative for" in str(error) and "not implemented" in str(error):
                raise NoDerivativeError from None
            raise
    return [None if gradient is None else tracer.copy(gradient) for gradient in found]


def _tensors(structure: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, Tensor)]
