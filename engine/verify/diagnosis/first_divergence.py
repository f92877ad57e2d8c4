"""Finds the first operator that diverges, by interpreting the model in PyTorch in lockstep with the converted graph.

Each operator receives the converted graph's intermediate values as input. A difference in its result is therefore
caused by that operator, and not by rounding error accumulated before it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.importer.interface.interface import PYTORCH_ERRORS
from engine.importer.interpreter import operators
from engine.importer.interpreter.execution_path import PathRecorder
from engine.importer.interpreter.interpreter import Interpreter, Origin, Scope
from engine.importer.ir.attributes import cloned
from engine.importer.ir.autograd import AUTOGRAD_CALLS
from engine.importer.ir.script import Block, Script, ScriptNode
from engine.lower.rules.helpers import HALF_DTYPES
from engine.tensors.torch_arrays import dequantised
from engine.torch_private import Op, tree_map
from engine.verify.compare import Difference, difference, differing, largest_error
from engine.verify.diagnosis.rounding import jitter, tensors_in, within_rounding, within_spread, writes
from engine.verify.diagnosis.unspecified import is_valid, only_non_finite, stem
from engine.verify.diagnosis.valid_results import is_possible_draw

_DEPENDS_ON_DTYPE = re.compile(r"nan_to_num|.*rms_norm|.*pinv.*|linalg_lstsq|nextafter|view")
"""In float64 these compute a different function, with other limits or default tolerances."""
_INTERPOLATIONS = re.compile(r"_?upsample_.*(linear|cubic).*")
_ZERO_WEIGHT = 1e-4


class DivergedError(Exception):
    def __init__(self, origin: Origin, found: Difference) -> None:
        super().__init__(origin, found)
        self.origin, self.difference = origin, found


class PathChangedError(Exception):
    """The runs part: with the graph's intermediate values a branch takes its other side, or a backward pass begins."""


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _widened(arg: Any) -> Any:
    if isinstance(arg, Tensor):
        return arg.to(_widened(arg.dtype), copy=True) if arg.is_floating_point() or arg.is_complex() else arg.clone()
    if isinstance(arg, torch.dtype) and (arg.is_floating_point or arg.is_complex):
        return torch.complex128 if arg.is_complex else torch.float64
    return arg


def _in_float64(node: ScriptNode, op: Op, args: list[Any], theirs: list[Tensor]) -> list[Tensor] | None:
    """The operator's results when it computes in float64, rounded to their own dtypes."""
    if _DEPENDS_ON_DTYPE.fullmatch(stem(node.kind)) or any(tensor.is_quantized for tensor in tensors_in(args)):
        return None
    if torch.Tag.pointwise in op.tags and theirs[0].is_floating_point():  # PyTorch promotes the integers to floats
        args = [
            arg.to(theirs[0].dtype) if isinstance(arg, Tensor) and arg.dtype == torch.int64 else arg for arg in args
        ]
    try:
        results = list(map(_real, tensors_in(operators.invoke(op, tree_map(_widened, args)))))
    except PYTORCH_ERRORS:
        return None
    if [tensor.shape for tensor in results] != [tensor.shape for tensor in theirs]:
        return None
    return [exact.to(own.dtype) if own.is_floating_point() else own for exact, own in zip(results, theirs, strict=True)]


class Float64Interpreter(PathRecorder):
    """Runs PyTorch with each sum computed in float64, since a long sum has more error than jitter reveals."""

    def apply(self, node: ScriptNode, op: Op, args: list[Any]) -> Any:
        result = super().apply(node, op, args)
        if not (torch.Tag.pointwise in op.tags or operators.shares_memory(op) or operators.is_random(op)):
            results = list(map(_real, tensors_in(result)))
            for own, exact in zip(results, _in_float64(node, op, args, results) or (), strict=False):
                if (own.requires_grad or not torch.equal(own, exact)) and all(own.stride()):
                    own.copy_(exact)  # the gradient then goes through float64 too
        return result


def _at_whole_pixels(op: Op, args: list[Any], ours: Tensor, theirs: Tensor) -> Tensor:
    """Returns `ours`, with PyTorch's values where the only difference is a NaN or an infinity that has zero weight.

    Where an output position falls exactly on a pixel, rounding decides which neighbour is blended in with zero weight.
    PyTorch's own kernels differ in this, by dtype and by processor.
    """
    x, *rest = args
    weights = operators.invoke(op, [(~x.isfinite()).to(x.dtype), *rest])
    clean = operators.invoke(op, [x.nan_to_num(0, 0, 0), *rest])
    return torch.where((weights.abs() < _ZERO_WEIGHT) & ~differing(ours, clean), theirs, ours)


class LockstepInterpreter(Interpreter):
    """Raises `DivergedError` at the first operator whose result is wrong in the converted graph."""

    def __init__(
        self, script: Script, decisions: Sequence[bool], intermediates: Mapping[tuple[int, int], Tensor]
    ) -> None:
        super().__init__(script)
        self.saw_unspecified = False
        """Whether an operator gave a different but valid result, after which the two runs cannot be compared."""
        self.imprecise: DivergedError | None = None
        """The first operator whose small results have a large relative error, although PyTorch's are accurate."""
        self.least_accurate: tuple[float, Origin | None] = (0.0, None)
        self._intermediates = intermediates
        self._decisions = iter(decisions)
        self._generator = torch.Generator().manual_seed(0)

    def evaluate(self, node: ScriptNode, args: list[Any], scope: Scope) -> Sequence[Any]:
        if node.kind in AUTOGRAD_CALLS:
            raise PathChangedError
        return super().evaluate(node, args, scope)

    def decide(self, node: ScriptNode, condition: Any) -> bool:
        if bool(condition) != next(self._decisions):
            raise PathChangedError
        return bool(condition)

    def apply(self, node: ScriptNode, op: Op, args: list[Any]) -> Any:
        before = cloned(args) if writes(op) else args
        result = super().apply(node, op, args)
        results = tensors_in(result)
        if "empty" in node.kind:  # the converted graph uses zeros for uninitialised memory
            result.zero_()
        theirs = [_real(tensor) for tensor in results]
        ours = [self._intermediates.get((self.step, index), tensor) for index, tensor in enumerate(theirs)]
        self._check_operator(node, op, before, ours, theirs)
        for target, got, expected in zip(results, ours, theirs, strict=True):
            if not torch.equal(got, expected) and all(target.stride()):
                error = largest_error(got, expected) / max(largest_error(expected, torch.zeros_like(expected)), 1e-30)
                if error > self.least_accurate[0]:
                    self.least_accurate = error, self.origin(node)
                if target.is_quantized:  # copy_ accepts floats only in the target's own memory layout
                    target.copy_(torch.quantize_per_tensor(got, target.q_scale(), target.q_zero_point(), target.dtype))
                elif target.shape == got.shape[: target.ndim]:
                    target.detach().copy_(torch.view_as_complex(got) if target.is_complex() else got)
        return result

    def _check_operator(
        self, node: ScriptNode, op: Op, args: list[Any], ours: list[Tensor], theirs: list[Tensor]
    ) -> None:
        def first_difference(strict: bool) -> Difference | None:
            pairs = zip(ours, theirs, strict=True)
            return next(filter(None, (difference(a, b, strict=strict) for a, b in pairs)), None)

        if (relative := first_difference(strict=True)) is None:
            return
        absolute = first_difference(strict=False)
        if self._is_unspecified(node, op, args, ours, theirs, strict=absolute is None):
            self.saw_unspecified = True
        elif not self._is_rounding(op, args, ours, theirs, strict=absolute is None):
            if absolute:
                raise DivergedError(self.origin(node), absolute)
            self.imprecise = self.imprecise or DivergedError(self.origin(node), relative)

    def _is_unspecified(
        self, node: ScriptNode, op: Op, args: list[Any], ours: list[Tensor], theirs: list[Tensor], *, strict: bool
    ) -> bool:
        named = {parameter.name: arg for parameter, arg in zip(operators.parameters(op), args, strict=True)}
        same_kind = all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in zip(ours, theirs, strict=True))
        switches = (named.get(name, True) for name in ("train", "training", "dropout", "dropout_p"))
        is_random = operators.is_random(op) and all(switches)
        is_draw = is_random and same_kind and is_possible_draw(node.kind, named, ours)
        if is_draw or is_valid(node.kind, named, ours, theirs):
            return True
        if not same_kind:
            return False
        if not strict and only_non_finite(node.kind, tensors_in(args), ours, theirs):
            return True
        overflows = any(tensor.dtype in HALF_DTYPES and not tensor.isfinite().all() for tensor in theirs)
        if overflows and all(dequantised(tensor).isfinite().all() for tensor in tensors_in(args)):
            # Half precision overflows at ordinary values, so the overflow is part of the model's behaviour.
            return False
        if _INTERPOLATIONS.fullmatch(stem(node.kind)) and not args[0].isfinite().all():
            ours = [_at_whole_pixels(op, args, ours[0], theirs[0])]
        if (exact := _in_float64(node, op, args, theirs)) is None:
            return False
        # Where ours equals the float64 result, the error is PyTorch's.
        rest = [
            torch.where(differing(a, truth, strict=strict), a, b)
            for a, b, truth in zip(ours, theirs, exact, strict=True)
        ]
        if not strict and only_non_finite(node.kind, tensors_in(args), rest, theirs):
            return True
        errors = [
            torch.where(b.isfinite() & truth.isfinite(), truth, b) for b, truth in zip(theirs, exact, strict=True)
        ]
        trials = [dict(enumerate(errors))] if _has_margin(op, theirs, strict=strict) else []
        return within_spread(dict(enumerate(rest)), dict(enumerate(theirs)), trials, strict=strict)

    def _is_rounding(self, op: Op, args: list[Any], ours: list[Tensor], theirs: list[Tensor], *, strict: bool) -> bool:
        exact = [(a, b) for a, b in zip(ours, theirs, strict=True) if not b.is_floating_point()]
        if not _has_margin(op, theirs, strict=strict) or any(difference(a, b) for a, b in exact):
            return False

        def rerun() -> dict[int, Tensor]:
            jittered = tree_map(lambda arg: jitter(arg, self._generator, spread=False), cloned(args))
            return dict(enumerate(map(_real, tensors_in(operators.invoke(op, jittered)))))

        return within_rounding(dict(enumerate(ours)), dict(enumerate(theirs)), rerun, strict=strict)


def _has_margin(op: Op, results: list[Tensor], *, strict: bool) -> bool:
    """Whether our error may be a multiple of PyTorch's own rounding error.

    Not in half precision, where that margin is as large as a real bug. Nor for an element-wise operator, which is an
    exact function of its input: the margin would excuse a wrong rule for ties or rounding, unless the error is too
    small for that (`strict`).
    """
    return all(tensor.itemsize != 2 for tensor in results) and (strict or torch.Tag.pointwise not in op.tags)


class ForcedLockstep(LockstepInterpreter):
    """Takes the given branch decisions whatever the conditions are, and checks only the operators inside `blocks`."""

    def __init__(
        self, script: Script, decisions: Sequence[bool], intermediates: Mapping[tuple[int, int], Tensor],
        blocks: Collection[Block],
    ) -> None:  # fmt: skip
        super().__init__(script, decisions, intermediates)
        self._blocks, self._depth = blocks, 0

    def decide(self, node: ScriptNode, condition: Any) -> bool:
        return next(self._decisions)

    def run_block(self, block: Block, arguments: Sequence[Any], scope: Scope) -> list[Any]:
        self._depth += block in self._blocks
        results = super().run_block(block, arguments, scope)
        self._depth -= block in self._blocks
        return results

    def _check_operator(
        self, node: ScriptNode, op: Op, args: list[Any], ours: list[Tensor], theirs: list[Tensor]
    ) -> None:
        if self._depth:
            super()._check_operator(node, op, args, ours, theirs)
            if self.imprecise:
                raise self.imprecise
