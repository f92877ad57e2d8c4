"""Runs the probes through PyTorch and through ONNX Runtime, and decides."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from engine.backends.failures import CheckFailedError
from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import Code, GraphferryError
from engine.importer.interface.axes import FreeAxis
from engine.lower.assemble import Lowered
from engine.lower.lowering import Lowering
from engine.passes.finalise import serialise
from engine.process.forked import CrashError, run_forked
from engine.verify.calls import Call, Reference, Results, first_difference, run
from engine.verify.compare import largest_error
from engine.verify.diagnosis.diagnosis import REMEDY, Inquiry
from engine.verify.diagnosis.rounding import tensors_in
from engine.verify.diagnosis.unspecified import reached_rows
from engine.verify.gradients import GradientInquiry, GradientReference
from engine.verify.optimiser import fence_optimiser
from engine.verify.probes.budget import Budget
from engine.verify.probes.probes import Probe, Probes, next_calls
from engine.verify.survival import survived
from engine.verify.unreached import check_unreached

_PATIENCE = 60
"""A loop may take this many times PyTorch's own limit in ONNX Runtime."""
_MOST_NAMED = 3
_MOST_FENCES = 8
_BLAME = "ONNX Runtime's optimiser is at fault, not the model: without it the same graph is right."


class OtherSizeFailedError(GraphferryError):
    """The graph is right for the examples, but not at another size that PyTorch takes."""

    def __init__(self, cause: GraphferryError) -> None:
        super().__init__(cause.code, cause.detail, **cause.extra)
        self.cause = cause


class _FencedError(Exception):
    """The graph has got barriers against the optimiser, so that verification must start again."""


@dataclass(frozen=True)
class Verdict:
    model: OnnxFiles
    report: dict[str, Any]
    least_sizes: dict[FreeAxis, int]
    """The graph must refuse anything smaller."""
    fenced: bool
    """Whether the graph needed barriers against the optimiser."""


def verify(trace: Lowering, lowered: Lowered, probes: Probes) -> Verdict:
    """A mismatch raises. Where the optimiser is at fault, this adds barriers to the lowered model."""
    fences = 0
    while True:
        with suppress(_FencedError):
            return Verifier(trace, lowered, probes, fences).verify()
        fences += 1


class Verifier:
    def __init__(self, trace: Lowering, lowered: Lowered, probes: Probes, fences: int) -> None:
        self._lowered, self._interface, self._probes, self._fences = lowered, trace.interface, probes, fences
        reference, inquiry = (GradientReference, GradientInquiry) if trace.wiring else (Reference, Inquiry)
        self._reference = reference(trace, lowered)
        self._inquiry = inquiry(trace, lowered, self._reference)
        self._unreached = dict(trace.program.sides)
        self._state: dict[str, Any] = {}
        """What the first example leaves."""
        self._runs, self._error = 0, 0.0
        self._budget = Budget()
        self._model = serialise(lowered.model)
        self._session = self._load()

    def verify(self) -> Verdict:
        for probe in self._probes:
            try:
                if self._budget.allows(probe.variant_work):
                    self._try(probe)
            except GraphferryError as error:
                if probe.other_sizes:
                    raise OtherSizeFailedError(error) from None
                raise
        least_sizes, gaps = self._least_sizes(), []
        if self._lowered.random_outputs:
            names = ", ".join(map(repr, sorted(self._lowered.random_outputs)))
            gaps.append(f"Random results ({names}) were checked step by step, taking the random draws as given.")
        if self._unreached:
            places = "; ".join(list(dict.fromkeys(map(str, self._unreached.values())))[:_MOST_NAMED])
            checked = check_unreached(self._interface, self._unreached, self._probes, self._inquiry, self._budget)
            steps = " Its operators were only checked one by one." if checked else ""
            gaps.append(f"No input that was tried reached one side of {places}.{steps} Add an example that does.")
        if self._budget.cut:
            gaps.append(f"The limit on verification's work left out {self._budget.cut} further variants of the probes.")
        report = {"status": "partial" if gaps else "passed", "runs": self._runs, "max_abs_error": self._error}
        report |= {"detail": " ".join(gaps)} if gaps else {}
        report |= {"unfinished": True} if self._budget.cut else {}
        return Verdict(self._model, report, least_sizes, self._fences > 0)

    def _load(self) -> Session:
        try:
            if _has_halves(self._lowered.model):
                run_forked(lambda: Session(self._model, threads=1).device)
            return Session(self._model)
        except CrashError:
            detail = "ONNX Runtime crashes when it loads the converted model."
        except GraphferryError as error:
            detail = f"The converted model is unusable. {error.detail}"
        try:
            run_forked(lambda: Session(self._model, threads=1, optimise=False).device)
        except (CrashError, GraphferryError):
            raise GraphferryError(Code.VERIFICATION_FAILED, f"{detail} {REMEDY}") from None
        raise self._fence(lambda _: True) or GraphferryError(Code.VERIFICATION_FAILED, f"{detail} {_BLAME} {REMEDY}")

    def _fence(self, is_right: Callable[[Session], bool]) -> _FencedError | None:
        helps = self._fences < _MOST_FENCES and fence_optimiser(self._lowered.model, is_right)
        return _FencedError() if helps else None

    def _least_sizes(self) -> dict[FreeAxis, int]:
        """The axes for which size 1 or 0 gives a wrong answer or a crash, with the least size that the graph may take.

        Kernels on both sides have special cases and faults there. Refusing that size keeps the axis free above it.
        """
        least = {}
        for axis, probe in self._probes.at_size(1):
            try:
                self._try(probe)
            except GraphferryError:
                if any(example[i].shape[j] == 1 for example in self._interface.examples for i, j in axis.places):
                    raise
                least[axis] = 2
        empty = dict(self._probes.at_size(0))
        tests = [partial(self._agrees_or_refuses, probe) for probe in empty.values()]
        verdicts = (
            [False] * len(tests) if self._interface.script.has_forks else survived(tests, self._session, self._model)
        )
        for (axis, probe), agrees in zip(empty.items(), verdicts, strict=True):
            if not agrees:
                least.setdefault(axis, 1)
            elif self._unreached and (call := self._reference.first_accepted(probe, {})):
                self._note_course(call)
        return least

    def _agrees_or_refuses(self, probe: Probe, session: Session) -> bool:
        if (call := self._reference.first_accepted(probe, {})) is None:
            return True
        try:
            return not first_difference(self._run(session, call), call.expected)
        except GraphferryError:
            return True

    def _try(self, probe: Probe) -> None:
        """A model with state gets each probe as a first call and as a second, and a stream after the first example."""
        if (call := self._reference.first_accepted(probe, {})) is None:
            return
        self._compare(call)
        if self._state and (second := self._reference.call(replace(probe, is_example=False), call.given, self._state)):
            self._compare(second)
        elif self._lowered.state and not self._state:
            state = self._state = call.state_after
            for following in next_calls(self._interface):
                if later := self._reference.first_accepted(following, state):
                    self._compare(later)
                    state = later.state_after

    def _compare(self, call: Call) -> None:
        probe = call.probe
        if not probe.is_example and not self._reference.takes(call.given):
            return
        try:
            ours = self._run(self._session, call)
        except GraphferryError as error:
            if isinstance(error, CheckFailedError) and not probe.is_example and not probe.must_run:
                return  # a refusal with its cause is no wrong answer
            detail = f"PyTorch runs the model on {call}, but the converted model does not. {error.detail}"
            if self._unoptimised(call) is not None:
                detail = f"{detail.partition(' Check the input')[0]} {_BLAME} {REMEDY}"
                if fenced := self._fence(lambda session: self._run(session, call) is not None):
                    raise fenced from None
            raise GraphferryError(Code.VERIFICATION_FAILED, detail, probe=probe.name) from None
        self._runs += 1
        self._note_course(call)
        if self._agrees(call, ours) and (probe.is_example or probe.other_sizes):
            errors = (largest_error(ours[name], theirs) for name, theirs in call.expected.items() if name in ours)
            self._error = max(self._error, *errors, 0.0)

    def _run(self, session: Session, call: Call) -> Results:
        return run(session, self._reference.feed(call), self._interface.limits.seconds * _PATIENCE)

    def _unoptimised(self, call: Call) -> Results | None:
        try:
            return self._run(Session(self._model, optimise=False), call)
        except GraphferryError:
            return None

    def _agrees(self, call: Call, ours: Results) -> bool:
        """False where the results differ in a way that PyTorch leaves open. A mismatch raises.

        The graph is judged without the optimiser first, and then the optimiser against that.
        """
        differ = partial(first_difference, strict=True)
        if not differ(ours, call.expected) or self._inquiry.is_slight_rounding(call, ours):
            return True
        plain = self._unoptimised(call) or ours
        symptom = differ(plain, call.expected)
        is_rounding = not symptom or self._inquiry.is_rounding(call, plain, symptom)

        def settled(results: Results) -> Results:
            return self._without_open_values(call, results, plain)

        if not (change := differ(settled(ours), plain)):
            return is_rounding and not differ(ours, plain)
        if not _loses_nan(ours, plain, call.expected) and self._inquiry.within_rounding(call, ours):
            return True
        raise self._fence(lambda session: not differ(settled(self._run(session, call)), plain)) or (
            self._inquiry.refusal(call, f"In {change[0]}, {change[1]}. {_BLAME} {REMEDY}", change[1], {})
        )

    def _without_open_values(self, call: Call, ours: Results, plain: Results) -> Results:
        """`plain`'s values take the place of random ones, and of a NaN in a row that was given a NaN or an infinity.

        A fused kernel multiplies in another order, which may turn an infinity into NaN.
        """
        inputs, found = tensors_in(call.given), dict(ours)
        is_finite = all(tensor.isfinite().all() for tensor in inputs)
        for name, got in ours.items():
            if name in plain and name.partition("[")[0] in self._lowered.random_outputs:
                found[name] = plain[name]
            elif not is_finite and name in plain and (got.shape, got.dtype) == (plain[name].shape, plain[name].dtype):
                found[name] = torch.where(got.isnan() & reached_rows(inputs, plain[name]), plain[name], got)
        return found

    def _note_course(self, call: Call) -> None:
        for side in call.course.sides if call.course else ():
            self._unreached.pop(side, None)


def _has_halves(model: ir.Model) -> bool:
    """The optimiser has crashed on their casts. A trial load of every other model would cost too much."""
    halves = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    casts = (node for node in model.graph.all_nodes() if node.op_type == "Cast")
    return any(value and value.dtype in halves for node in casts for value in (*node.inputs, *node.outputs))


def _loses_nan(ours: Results, plain: Results, expected: Results) -> bool:
    return any(
        bool((theirs.isnan() & plain[name].isnan() & ours[name].isfinite()).any())
        for name, theirs in expected.items()
        if name in ours and name in plain and ours[name].shape == plain[name].shape == theirs.shape
    )
