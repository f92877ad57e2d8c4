"""Finds the first operator that diverges, by replaying the model in PyTorch one step behind the conversion.

Each operator gets the conversion's own intermediate values as input. A difference in its result is then its own,
and not rounding that has grown on the way.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.export import operators
from engine.export.attributes import cloned
from engine.export.builtins import ModelRaisedError
from engine.export.course import EndlessError, Limits, Recorder
from engine.export.interface import PYTORCH_ERRORS
from engine.export.replay import Origin, Replay
from engine.export.script import Node, Script
from engine.torch_private import Op, tree_leaves, tree_map
from engine.verify.compare import Difference, difference, largest_error
from engine.verify.open_results import JUDGES, only_non_finite, stem

_TRIALS = 4
_ULPS = 2
_SAMPLE = 1 << 14
_MARGIN = 8
"""How many times PyTorch's own observed spread an error may be."""


class DivergedError(Exception):
    def __init__(self, origin: Origin, found: Difference) -> None:
        super().__init__(origin, found)
        self.origin, self.difference = origin, found


class OffCourseError(Exception):
    """With the conversion's intermediate values, a branch goes the other way."""


def _tensors(structure: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, Tensor) and not leaf.is_nested]


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def jitter(tensor: Any, generator: torch.Generator, *, spread: bool) -> Any:
    """The tensor as other rounding might have left it. With `spread`, as after a sum of terms of its usual size."""
    if not isinstance(tensor, Tensor) or not (tensor.is_floating_point() or tensor.is_complex()) or not tensor.numel():
        return tensor
    size = tensor.abs().double().nan_to_num(0, 0, 0)
    size = size + size.flatten()[:: size.numel() // _SAMPLE | 1].median() if spread else size
    noise = (
        torch.randn(tensor.shape, generator=generator, dtype=torch.float64)
        * size
        * (_ULPS * torch.finfo(tensor.dtype).eps)
    )
    return (tensor + noise).to(tensor.dtype)


def within_rounding(
    ours: Mapping[Any, Tensor], theirs: Mapping[Any, Tensor], rerun: Callable[[], Mapping[Any, Tensor]], narrowed: bool,
    most_trials: int = _TRIALS,
) -> bool:  # fmt: skip
    """Whether PyTorch's own results move as far as ours are off, when `rerun` rounds differently."""
    trials = []
    for _ in range(most_trials):
        with contextlib.suppress(EndlessError, ModelRaisedError, *PYTORCH_ERRORS):
            trials.append(rerun())
        if _within_spread(ours, theirs, trials, narrowed):
            return True
    return False


def _within_spread(
    ours: Mapping[Any, Tensor], theirs: Mapping[Any, Tensor], trials: Sequence[Mapping[Any, Tensor]], narrowed: bool
) -> bool:
    if ours.keys() != theirs.keys():
        return any(trial.keys() != theirs.keys() for trial in trials)
    for key, expected in theirs.items():
        if difference(got := ours[key], expected, narrowed=narrowed) is None:
            continue
        others = [trial[key] for trial in trials if key in trial]
        if not expected.is_floating_point() or any(other.shape != expected.shape for other in others):
            if all(difference(other, expected) is None for other in others):
                return False
            continue
        slack = _MARGIN * max((largest_error(other, expected) for other in others), default=0.0)
        # Where rounding decides between a number, an infinity and NaN, any of them will do.
        unstable = [(other.isnan() != expected.isnan()) | (other.isinf() != expected.isinf()) for other in others]
        if got.shape == expected.shape and unstable:
            got = torch.where(torch.stack(unstable).any(0), expected, got)
        if difference(got, expected, narrowed=narrowed, slack=slack):
            return False
    return True


class Jittered(Recorder):
    """PyTorch, with each operator's result, and any gradient for it, rounded a little differently."""

    def __init__(self, script: Script, limits: Limits, generator: torch.Generator) -> None:
        super().__init__(script, limits)
        self._generator = generator

    def apply(self, node: Node, op: Op, args: list[Any]) -> Any:
        result = super().apply(node, op, args)
        if not operators.is_view(op):
            for tensor in _tensors(result):
                if all(tensor.stride()) and (_writes(op) or not any(tensor is arg for arg in args)):
                    shake = partial(jitter, generator=self._generator, spread=torch.Tag.pointwise not in op.tags)
                    tensor.data.copy_(shake(tensor.data))
                    if tensor.requires_grad:
                        tensor.register_hook(shake)
        return result


def _writes(op: Op) -> bool:
    return any(parameter.written for parameter in operators.parameters(op))


def _leaks_nan(node: Node, op: Op, args: list[Any], ours: list[Tensor], theirs: list[Tensor]) -> bool:
    """On some processors PyTorch's bfloat16 convolution spreads a NaN past its window. Its float32 one does not."""
    if "conv" not in node.kind or [tensor.dtype for tensor in theirs] != [torch.bfloat16]:
        return False
    wide = operators.invoke(op, tree_map(lambda arg: arg.float() if isinstance(arg, Tensor) else arg, args))
    return not difference(ours[0], torch.where(theirs[0].isnan(), wide.bfloat16(), theirs[0]))


class Follower(Replay):
    """Raises `DivergedError` at the first operator whose result the conversion gets wrong."""

    def __init__(
        self, script: Script, decisions: Sequence[bool], taps: Mapping[tuple[int, int], Tensor], narrowed: bool
    ) -> None:
        super().__init__(script)
        self.open_result = False
        """Whether an operator gave another valid answer, after which the two runs cannot be compared."""
        self.nan_dropped: Origin | None = None
        self.least_accurate: tuple[float, Origin | None] = (0.0, None)
        self._taps, self._narrowed = taps, narrowed
        self._decisions = iter(decisions)
        self._generator = torch.Generator().manual_seed(0)

    def decide(self, node: Node, condition: Any) -> bool:
        if bool(condition) != next(self._decisions):
            raise OffCourseError
        return bool(condition)

    def apply(self, node: Node, op: Op, args: list[Any]) -> Any:
        before = cloned(args) if _writes(op) else args
        result = super().apply(node, op, args)
        results = _tensors(result)
        if "empty" in node.kind:  # the conversion's stand-in for uninitialised memory
            result.zero_()
        theirs = [_real(tensor) for tensor in results]
        ours = [self._taps.get((self.step, index), tensor) for index, tensor in enumerate(theirs)]
        found = next(
            filter(None, (difference(a, b, narrowed=self._narrowed) for a, b in zip(ours, theirs, strict=True))), None
        )
        if found and not self._excused(node, op, before, ours, theirs):
            raise DivergedError(self.origin(node), found)
        for target, got, expected in zip(results, ours, theirs, strict=True):
            if not torch.equal(got, expected) and all(target.stride()):
                error = largest_error(got, expected) / max(largest_error(expected, torch.zeros_like(expected)), 1e-30)
                if error > self.least_accurate[0]:
                    self.least_accurate = error, self.origin(node)
                if target.is_quantized:  # it takes floats only in its own layout
                    target.copy_(torch.quantize_per_tensor(got, target.q_scale(), target.q_zero_point(), target.dtype))
                elif target.shape == got.shape[: target.ndim]:
                    target.copy_(torch.view_as_complex(got) if target.is_complex() else got)
        return result

    def _excused(self, node: Node, op: Op, args: list[Any], ours: list[Tensor], theirs: list[Tensor]) -> bool:
        named = {parameter.name: arg for parameter, arg in zip(operators.parameters(op), args, strict=True)}
        same_kind = all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in zip(ours, theirs, strict=True))
        is_random = operators.is_random(op) and named.get("train", named.get("training", named.get("dropout_p", True)))
        if (is_random and same_kind) or (stem(node.kind) in JUDGES and JUDGES[stem(node.kind)](named, ours, theirs)):
            self.open_result = True
            return True
        if only_non_finite(node.kind, _tensors(args), ours, theirs) or _leaks_nan(node, op, args, ours, theirs):
            self.nan_dropped = self.nan_dropped or self.origin(node)
            return True
        exact = [(a, b) for a, b in zip(ours, theirs, strict=True) if not b.is_floating_point()]
        if torch.Tag.pointwise in op.tags or any(difference(a, b) for a, b in exact):
            return False  # these are exact functions of their input: jitter would excuse a wrong tie or rounding rule

        if any(tensor.itemsize == 2 for tensor in theirs):
            return False  # the jitter would be as large as a real fault

        def rerun() -> dict[int, Tensor]:
            shaken = tree_map(lambda arg: jitter(arg, self._generator, spread=False), cloned(args))
            return dict(enumerate(map(_real, _tensors(operators.invoke(op, shaken)))))

        return within_rounding(dict(enumerate(ours)), dict(enumerate(theirs)), rerun, self._narrowed)
