"""Goes back over a tape, and traces each step's derivative like any other PyTorch code."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.importer.interpreter import operators
from engine.importer.interpreter.interpreter import Origin, UnsupportedError
from engine.lower.rules.helpers import known, like
from engine.lower.tracing.aliasing import Content
from engine.lower.tracing.quantised import is_quantised
from engine.lower.tracing.registry import DERIVATIVES, RULES
from engine.lower.tracing.tape import Step, Tape
from engine.lower.tracing.tracer import current
from engine.torch_private import enable_python_dispatcher, tree_leaves, tree_map

Gradients = Sequence[Tensor | None]
"""None is zero."""
Report = Callable[[Origin, Exception], None]
_QUANTISED = re.compile(r"quantized|fbgemm")
_BY_RULE = re.compile(
    r"::_?conv|avg_pool|upsample|grid_sampler|affine_grid|::(batch|instance|group|rms)_norm|attention|transformer"
    r"|::(lstm|gru|rnn_\w+)\.|_sequence|::_?pad|_pad\dd|embedding_bag|::copy$|dist|rrelu|nested|padded"
)
"""These go back through the steps of their rules. Their own backward kernels have no conversion, or fix axes."""


class NoDerivativeError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("PyTorch has no derivative for it")


def pull(
    function: Callable[..., Any], args: Sequence[Any], sources: Sequence[Tensor], upstream: Gradients
) -> list[Tensor | None]:
    """The gradients for `sources`, which are among `args`, given one for each tensor of `function(*args)`."""
    tape = Tape(current())
    own = {id(source): current().copy(source) for source in sources}
    watched = [tape.watch(own[id(source)]) for source in sources]
    with tape.recording():
        results = _tensors(function(*tree_map(lambda leaf: own.get(id(leaf), leaf), list(args))))
    found = sweep(tape, tape.steps, zip(results, upstream, strict=True))
    return [found.get(tape.content(source)) for source in watched]


def sweep(
    tape: Tape, steps: Sequence[Step], seeds: Iterable[tuple[Tensor, Tensor | None]], report: Report | None = None
) -> dict[Content, Tensor]:
    """The gradients for what `steps` start from. With `report`, it goes on after a step that fails."""
    found: dict[Content, Tensor] = {}

    def add(tensor: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and tape.follows(tensor):
            content, gradient = tape.content(tensor), _fitted(gradient, tensor)
            found[content] = found[content] + gradient if content in found else gradient

    for tensor, gradient in seeds:
        add(tensor, gradient)
    for step in reversed(steps):
        upstream = [found.pop(tape.content(result), None) for result in step.results]
        if all(gradient is None for gradient in upstream):
            continue
        current().move_to(step.origin)
        sources = list(filter(tape.follows, tree_leaves(step.args)))
        try:
            for source, gradient in zip(sources, _go_back(step, sources, upstream), strict=True):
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


def or_zeros(gradients: Gradients, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.zeros_like(t) if gradient is None else gradient for gradient, t in zip(gradients, tensors, strict=True)
    ]


def _fitted(gradient: Tensor, tensor: Tensor) -> Tensor:
    """A size that depends on data gets another symbol each time it is computed."""
    gradient = gradient.to(tensor.dtype)
    if all(known(a == b) for a, b in zip(gradient.shape, tensor.shape, strict=True)):
        return gradient
    return like(current().value(gradient), tensor)


def _go_back(step: Step, sources: list[Tensor], upstream: Gradients) -> Gradients:
    call, args = step.call, step.args
    if call in DERIVATIVES:
        wanted = [any(arg is source for source in sources) for arg in args]
        if sum(wanted) < len(sources):
            raise UnsupportedError("its gradient for these arguments is not converted")
        gradients = DERIVATIVES[call](upstream, wanted, *args)
        return [gradients[position] for position, is_wanted in enumerate(wanted) if is_wanted]
    if _QUANTISED.search(call.name()) or any(map(is_quantised, tree_leaves([args, step.results]))):
        raise NoDerivativeError
    if call in RULES and _BY_RULE.search(call.name()):
        return pull(partial(_opened, call), args, sources, upstream)
    try:
        return _by_autograd(call, args, sources, upstream)
    except NoDerivativeError:
        raise
    except Exception as error:
        try:  # PyTorch's backward kernel has no conversion, but the steps of the forward one may have
            return pull(partial(_opened, call), args, sources, upstream)
        except Exception:
            raise error from None


def _opened(op: Any, *args: Any) -> Any:
    with current().calling(op):
        return current().convert(op, list(args))


def _by_autograd(op: Any, args: list[Any], sources: list[Tensor], upstream: Gradients) -> Gradients:
    """The call is traced once more, with autograd on. The builder shares the nodes that it has made already."""
    tracer = current()
    with torch.inference_mode(False), torch.enable_grad(), enable_python_dispatcher():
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
            found = torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)
        except RuntimeError as error:
            if "derivative for" in str(error) and "not implemented" in str(error):
                raise NoDerivativeError from None
            raise
    return [None if gradient is None else tracer.copy(gradient) for gradient in found]


def _tensors(structure: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, Tensor)]
