"""Estimates the error that rounding can explain, from the spread of PyTorch's results under jitter."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.importer.interface.interface import PYTORCH_ERRORS
from engine.importer.interpreter import operators
from engine.importer.interpreter.builtins import ModelRaisedError
from engine.importer.interpreter.execution_path import LoopLimitError, LoopLimits, PathRecorder
from engine.importer.ir.script import Script, ScriptNode
from engine.tensors.torch_arrays import dequantised
from engine.torch_private import Op, tree_leaves
from engine.verify.compare import difference, differing, largest_error

_TRIALS = 4
_ULPS = 2
_MIN_JITTER = 1e-12
"""Relative. A long float64 sum loses this much, which is still far below float64's tolerance."""
_SAMPLE = 1 << 14
_LARGE = (1 << 17) - 1
"""A prime, so that noise repeated at this distance does not line up with a tensor's rows."""
_MARGIN = 8
"""Our error may be this many times the spread observed in PyTorch."""


def tensors_in(structure: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, Tensor) and not leaf.is_nested]


def jitter(tensor: Any, generator: torch.Generator, *, spread: bool) -> Any:
    """Adds noise the size of a rounding error. With `spread`, that of a sum whose terms have the median magnitude."""
    if not isinstance(tensor, Tensor) or not (tensor.is_floating_point() or tensor.is_complex()) or not tensor.numel():
        return tensor
    is_large = tensor.dtype == torch.float32 and tensor.numel() > _LARGE
    size = tensor.abs().to(torch.float32 if is_large else torch.float64).nan_to_num(0, 0, 0)
    size = size + size.flatten()[:: size.numel() // _SAMPLE | 1].median() if spread else size
    if is_large:  # drawing a number for each element would take far longer than the model
        draws = torch.randn(_LARGE, generator=generator) * (_ULPS * torch.finfo(tensor.dtype).eps)
        return tensor.addcmul(size, draws.repeat(size.numel() // _LARGE + 1)[: size.numel()].view(size.shape))
    noise = (
        torch.randn(tensor.shape, generator=generator, dtype=torch.float64)
        * size
        * (_ULPS * max(torch.finfo(tensor.dtype).eps, _MIN_JITTER))
    )
    return (tensor + noise).to(tensor.dtype)


def within_rounding(
    ours: Mapping[Any, Tensor], theirs: Mapping[Any, Tensor], rerun: Callable[[], Mapping[Any, Tensor]],
    max_trials: int = _TRIALS, *, strict: bool = False,
) -> bool:  # fmt: skip
    """Whether our error is within the spread of PyTorch's results when `rerun` repeats the call with jitter."""
    trials = []
    for _ in range(max_trials):
        with contextlib.suppress(LoopLimitError, ModelRaisedError, *PYTORCH_ERRORS):
            trials.append(rerun())
        if within_spread(ours, theirs, trials, strict=strict):
            return True
    return False


def within_spread(
    ours: Mapping[Any, Tensor], theirs: Mapping[Any, Tensor], trials: Sequence[Mapping[Any, Tensor]], *, strict: bool
) -> bool:
    if ours.keys() != theirs.keys():
        return any(trial.keys() != theirs.keys() for trial in trials)
    for key, expected in theirs.items():
        if difference(got := ours[key], expected, strict=strict) is None:
            continue
        others = [trial[key] for trial in trials if key in trial]
        if not expected.is_floating_point() or any(other.shape != expected.shape for other in others):
            if all(difference(other, expected) is None for other in others):
                return False
            # One integer that jitter changes, such as a near tie's argmax, must not excuse all the others.
            if all(each.shape == expected.shape for each in (got, *others)):
                wrong, *unstable_counts = ((dequantised(x) != dequantised(expected)).sum() for x in (got, *others))
                if wrong > _MARGIN * sum(unstable_counts):
                    return False
            continue
        slack = _MARGIN * max((largest_error(other, expected) for other in others), default=0.0)
        # Where rounding decides between a finite number, an infinity and NaN, any of them is accepted.
        unstable = [(other.isnan() != expected.isnan()) | (other.isinf() != expected.isinf()) for other in others]
        if got.shape == expected.shape and unstable:
            got = torch.where(torch.stack(unstable).any(0), expected, got)
        if difference(got, expected, strict=strict, slack=slack):
            return False
        # One element that jitter moves by a whole step must not excuse the same error in all the others.
        wrong = differing(dequantised(got), dequantised(expected), strict=strict)
        if wrong.any() and _errors(got, expected)[wrong].sum() > _MARGIN * sum(
            _errors(other, expected).sum() for other in others
        ):
            return False
    return True


def _errors(got: Tensor, expected: Tensor) -> Tensor:
    return (dequantised(got).double() - dequantised(expected).double()).abs().nan_to_num(0, 0, 0)


class JitterInterpreter(PathRecorder):
    """Runs PyTorch with jitter on each operator's result, and on the gradient of that result."""

    def __init__(self, script: Script, limits: LoopLimits, generator: torch.Generator) -> None:
        super().__init__(script, limits)
        self._generator = generator

    def apply(self, node: ScriptNode, op: Op, args: list[Any]) -> Any:
        result = super().apply(node, op, args)
        if not operators.is_view(op):
            for tensor in tensors_in(result):
                if all(tensor.stride()) and (writes(op) or not any(tensor is arg for arg in args)):
                    add_jitter = partial(jitter, generator=self._generator, spread=torch.Tag.pointwise not in op.tags)
                    tensor.data.copy_(add_jitter(tensor.data))
                    if tensor.requires_grad:
                        tensor.register_hook(add_jitter)
        return result


def writes(op: Op) -> bool:
    return any(parameter.written for parameter in operators.parameters(op))
