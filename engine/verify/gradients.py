"""Verifies gradients against PyTorch's autograd: those of a gradient model, and those that a model takes itself."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from engine.errors import summarise
from engine.importer.interface.gradient import differentiate
from engine.importer.interface.interface import PYTORCH_ERRORS, InputValues
from engine.importer.interpreter import operators
from engine.importer.ir.attributes import cloned
from engine.importer.ir.script import ScriptNode
from engine.importer.unsupported import finding
from engine.lower.assemble import Lowered
from engine.lower.interpreter import unsupported_error
from engine.lower.lowering import Lowering
from engine.lower.rules.attention import KEY_PADDING, dense_encoder_layer, multi_head_attention
from engine.lower.rules.helpers import aten
from engine.torch_private import Op, tree_leaves
from engine.verify.calls import OutputDifference, Reference, ReferenceCall, Results, first_difference
from engine.verify.diagnosis.diagnosis import Diagnoser
from engine.verify.diagnosis.first_divergence import Float64Interpreter
from engine.verify.diagnosis.rounding import JitterInterpreter, jitter, within_rounding
from engine.verify.diagnosis.unspecified import stem
from engine.verify.probes.probes import Probe

_MAX_TRIALS = 24
"""If rounding moved a value across a kink (as in ReLU), jitter may need many trials to move it across too."""
_PICKS_AMONG_TIES = re.compile(r"m?sort|topk|kthvalue|(nan)?(median|quantile)|mode|_?linalg_(eig|svd).*|svd")
_PADDING_MASKS: Any = WeakTensorKeyDictionary()
"""Padded tensors stand in for nested ones. This maps each to the mask of its positions that are not padding."""


class GradientReference(Reference):
    def __init__(self, lowering: Lowering, lowered: Lowered) -> None:
        super().__init__(lowering, lowered)
        assert lowering.gradient_signature
        self._signature = lowering.gradient_signature

    def _run_model(self, probe: Probe, inputs: InputValues) -> tuple[Any, Mapping[str, Tensor]]:
        try:
            return self.autograd(self.interface.script.call, inputs, torch.clone)
        except PYTORCH_ERRORS as error:
            if not probe.is_example:
                raise
            named = re.search(r"derivative for '?(?:aten::)?(\w+)", str(error))
            reason = f"PyTorch's autograd fails: {summarise(error, 200)}"
            raise unsupported_error([finding(f"aten::{named[1]}" if named else "autograd", reason=reason)]) from None

    def autograd(
        self, call: Callable[[list[Any]], Any], inputs: InputValues, keep: Callable[[Tensor], Tensor]
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Returns the gradients and the upstream gradients.

        `keep` copies each tensor that autograd saves, so that the model may write to the original in place.
        """
        with _saving(keep), unfused_transformers():
            return differentiate(call, self.interface, inputs, self._signature)


def _saving(keep: Callable[[Tensor], Tensor]) -> Any:
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: keep(tensor.detach()), lambda tensor: tensor)


class _TieBreakingInterpreter(JitterInterpreter):
    """Breaks ties at random. Where PyTorch may pick any of several equal values, the gradient may go to any of them."""

    def apply(self, node: ScriptNode, op: Op, args: list[Any]) -> Any:
        if _PICKS_AMONG_TIES.fullmatch(stem(node.kind)) and args[0].is_floating_point():
            x, scale = args[0], args[0].detach().abs().nan_to_num(0, 0, 0) + 1
            args = [x + (jitter(scale, self._generator, spread=False) - scale), *args[1:]]
        return super().apply(node, op, args)


class AutogradDiagnoser(Diagnoser):
    """For results that may be gradients."""

    def within_rounding(self, call: ReferenceCall, ours: Results, max_trials: int = _MAX_TRIALS) -> bool:
        """Never strict: a gradient near 0 is often a difference of larger terms, in autograd too."""
        rerun = partial(self._jittered, call, torch.Generator().manual_seed(0))
        is_close = not first_difference(ours, call.expected)
        return is_close or within_rounding(ours, call.expected, rerun, max_trials)

    def is_rounding(self, call: ReferenceCall, ours: Results, observed: OutputDifference) -> bool:
        if _only_non_finite(call, ours):
            return False
        if self.within_rounding(call, ours):
            return True
        lockstep, _ = self._run_lockstep(call, observed)  # raises if an operator of the forward pass is wrong
        if lockstep and lockstep.saw_unspecified and not call.probe.is_example:
            return False
        if self._is_long_sum(call, ours):
            return False
        raise self._mismatch(call, None, *observed)

    def _is_long_sum(self, call: ReferenceCall, ours: Results) -> bool:
        """Whether PyTorch's own sums are about as far from those in float64."""
        interpreter = Float64Interpreter(self._interface.script, self._interface.limits)
        with _saving(torch.clone):
            return within_rounding(ours, call.expected, lambda: self._interpret(interpreter, call)[1], max_trials=1)

    def _jittered(self, call: ReferenceCall, generator: torch.Generator) -> Results:
        interpreter = _TieBreakingInterpreter(self._interface.script, self._interface.limits, generator)
        with _saving(lambda saved: jitter(saved, generator, spread=False).clone()):
            return self._interpret(interpreter, call)[1]


class GradientDiagnoser(AutogradDiagnoser):
    _reference: GradientReference

    def _is_long_sum(self, call: ReferenceCall, ours: Results) -> bool:
        return False

    def _jittered(self, call: ReferenceCall, generator: torch.Generator) -> Results:
        script = self._interface.script
        interpreter = _TieBreakingInterpreter(script, self._interface.limits, generator)
        with script.attributes.holding(call.state):
            gradients, _ = self._reference.autograd(
                interpreter.run, call.inputs, lambda saved: jitter(saved, generator, spread=False).clone()
            )
            state = {path: interpreter.get_attribute(*interpreter.locate(path)) for path in self._lowered.state}
            return self._reference.results(gradients, cloned(state))


def _only_non_finite(call: ReferenceCall, ours: Results) -> bool:
    """Whether the gradients differ only in how NaN and infinities spread.

    Backward kernels, including PyTorch's own, disagree on whether a zero gradient times NaN is skipped. So ours may
    have a NaN where autograd has none, but never a finite number where autograd has a NaN.
    """
    if ours.keys() != call.expected.keys() or any(ours[name].shape != call.expected[name].shape for name in ours):
        return False
    if any((theirs.isnan() & ours[name].isfinite()).any() for name, theirs in call.expected.items()):
        return False
    is_finite = all(leaf.isfinite().all() for leaf in tree_leaves(call.inputs) if isinstance(leaf, Tensor))
    if not (is_finite or call.probe.is_example or call.probe.other_sizes):
        return True
    # An example may hold infinities, as an attention mask does. Gradients that are finite on both sides must agree.
    defined = {
        name: torch.where(theirs.isfinite() & (ours[name].isfinite() | is_finite), ours[name], theirs)
        for name, theirs in call.expected.items()
    }
    return first_difference(defined, call.expected) is None


def _nested(x: Tensor, present: Tensor) -> Tensor:
    padded = torch.where(present.unsqueeze(-1), x, 0)
    _PADDING_MASKS[padded] = present
    return padded


def _nest(x: Tensor, mask: Tensor, _check: bool) -> Tensor:
    return _nested(x, torch.arange(x.shape[1]) < mask.sum(1, keepdim=True))


def _encoder_layer(x: Tensor, *rest: Any) -> Tensor:
    if (present := _PADDING_MASKS.get(x)) is None:
        return dense_encoder_layer(x, *rest)
    return _nested(dense_encoder_layer(x, *rest[:-2], ~present, KEY_PADDING), present)


def _unnest(x: Tensor, filler: float, _shape: list[int] | None) -> Tensor:
    return torch.where(_PADDING_MASKS[x].unsqueeze(-1), x, filler)


_STEPS: dict[Op, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten._nested_tensor_from_mask.default: _nest,
    aten.to_padded_tensor.default: _unnest,
}


def _call(op: Op, *args: Any) -> Any:
    return _STEPS[op](*operators.bind(op, args, {}))


@contextmanager
def unfused_transformers() -> Iterator[None]:
    """A stock transformer traced under `no_grad` uses fused operators with no derivatives. This runs them in steps."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for op in _STEPS:
            library.impl(op, partial(_call, op), "AutogradCPU")
        yield
    finally:
        del library  # unregisters its kernels
