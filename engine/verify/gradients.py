"""Holds a gradient model to PyTorch's autograd on the original."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.errors import summarise
from engine.importer.interface.gradient import differentiate
from engine.importer.interface.interface import PYTORCH_ERRORS, Given
from engine.importer.ir.attributes import cloned
from engine.importer.ir.script import Node
from engine.importer.unsupported import finding
from engine.lower.assemble import Lowered
from engine.lower.interpreter import unsupported
from engine.lower.lowering import Lowering
from engine.torch_private import Op, tree_leaves
from engine.verify.calls import Call, Reference, Results, Symptom, first_difference
from engine.verify.diagnosis.diagnosis import Inquiry
from engine.verify.diagnosis.rounding import Jittered, jitter, within_rounding
from engine.verify.diagnosis.unspecified import stem
from engine.verify.fused import transformers_in_steps
from engine.verify.probes.probes import Probe

_MOST_TRIALS = 24
"""Where rounding puts a value on the other side of a kink, it may take several trials to do so again."""
_PICKS_AMONG_TIES = re.compile(r"m?sort|topk|kthvalue|(nan)?(median|quantile)|mode|_?linalg_(eig|svd).*|svd")


class GradientReference(Reference):
    def __init__(self, trace: Lowering, lowered: Lowered) -> None:
        super().__init__(trace, lowered)
        assert trace.wiring
        self._wiring = trace.wiring

    def _answer(self, probe: Probe, given: Given) -> tuple[Any, Mapping[str, Tensor]]:
        try:
            return self.autograd(self.interface.script.call, given, torch.clone)
        except PYTORCH_ERRORS as error:
            if not probe.is_example:
                raise
            named = re.search(r"derivative for '?(?:aten::)?(\w+)", str(error))
            reason = f"PyTorch's autograd fails: {summarise(error, 200)}"
            raise unsupported([finding(f"aten::{named[1]}" if named else "autograd", reason=reason)]) from None

    def autograd(
        self, call: Callable[[list[Any]], Any], given: Given, keep: Callable[[Tensor], Tensor]
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The gradients, and the upstream ones. `keep` copies what is saved, so that the model may write to it."""
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: keep(tensor.detach()), lambda tensor: tensor)
        with hooks, transformers_in_steps():
            return differentiate(call, self.interface, given, self._wiring)


class _Untied(Jittered):
    """Where PyTorch leaves open which of several equal values it picks, the gradient may go to any of them."""

    def apply(self, node: Node, op: Op, args: list[Any]) -> Any:
        if _PICKS_AMONG_TIES.fullmatch(stem(node.kind)) and args[0].is_floating_point():
            x, scale = args[0], args[0].detach().abs().nan_to_num(0, 0, 0) + 1
            args = [x + (jitter(scale, self._generator, spread=False) - scale), *args[1:]]
        return super().apply(node, op, args)


class GradientInquiry(Inquiry):
    _reference: GradientReference

    def within_rounding(self, call: Call, ours: Results, most_trials: int = _MOST_TRIALS) -> bool:
        """A gradient near 0 is often a difference of larger terms, in autograd too, so it is not judged relatively."""
        rerun = partial(self._jittered, call, torch.Generator().manual_seed(0))
        is_close = not first_difference(ours, call.expected)
        return is_close or within_rounding(ours, call.expected, rerun, most_trials)

    def is_rounding(self, call: Call, ours: Results, symptom: Symptom) -> bool:
        if _only_non_finite(call, ours):
            return False
        if self.within_rounding(call, ours):
            return True
        follower, _ = self._follow(call, symptom)  # raises if an operator is wrong on the way forward
        if follower and follower.open_result and not call.probe.is_example:
            return False
        raise self._mismatch(call, None, *symptom)

    def _jittered(self, call: Call, generator: torch.Generator) -> Results:
        script = self._interface.script
        replay = _Untied(script, self._interface.limits, generator)
        with script.attributes.holding(call.state):
            gradients, _ = self._reference.autograd(
                replay.run, call.given, lambda saved: jitter(saved, generator, spread=False).clone()
            )
            state = {path: replay.get_attribute(*replay.locate(path)) for path in self._lowered.state}
            return self._reference.results(gradients, cloned(state))


def _only_non_finite(call: Call, ours: Results) -> bool:
    """Backward kernels differ, among PyTorch's own too, in whether a zero gradient times NaN is left out.

    So ours may have a NaN where autograd's has none, but never a plain number where autograd's has a NaN.
    """
    if ours.keys() != call.expected.keys() or any(ours[name].shape != call.expected[name].shape for name in ours):
        return False
    if any((theirs.isnan() & ours[name].isfinite()).any() for name, theirs in call.expected.items()):
        return False
    if not all(leaf.isfinite().all() for leaf in tree_leaves(call.given) if isinstance(leaf, Tensor)):
        return True
    defined = {name: torch.where(theirs.isfinite(), ours[name], theirs) for name, theirs in call.expected.items()}
    return first_difference(defined, call.expected) is None
