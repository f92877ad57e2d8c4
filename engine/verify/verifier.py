"""Runs each probe through PyTorch and ONNX Runtime, and accepts or rejects the converted graph."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from engine.backends.failures import CheckFailedError
from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import Code, GraphferryError
from engine.importer.interface.axes import DynamicAxis
from engine.lower.assemble import Lowered
from engine.lower.lowering import Lowering
from engine.passes.finalise import serialise
from engine.process.forked import CrashError, ForkTimeoutError, run_forked
from engine.verify.barrier_search import find_barriers
from engine.verify.calls import OutputDifference, Reference, ReferenceCall, Results, first_difference, run
from engine.verify.compare import largest_error
from engine.verify.diagnosis.diagnosis import REMEDY, Diagnoser
from engine.verify.diagnosis.rounding import tensors_in
from engine.verify.diagnosis.unspecified import reached_rows
from engine.verify.gradients import AutogradDiagnoser, GradientDiagnoser, GradientReference
from engine.verify.probes.budget import Budget, lockstep_work
from engine.verify.probes.probes import Probe, Probes, next_calls
from engine.verify.report import success_report
from engine.verify.unreached import check_unreached

_TIMEOUT_FACTOR = 60
"""A run in ONNX Runtime may take this many times as long as the time limit for PyTorch."""
_MAX_BRANCHES_NAMED = 3
_MAX_RESTARTS = 8
_ORT_BUG = "ONNX Runtime's optimiser is at fault, not the model: without it the same graph is right."
_CPU_SECONDS_PER_CHECK = 60
_DEADLOCK_SECONDS, _TIMEOUT_SECONDS = 5, 900


class OtherSizeFailedError(GraphferryError):
    """The graph is right for the examples, but wrong at another size that PyTorch accepts."""

    def __init__(self, cause: GraphferryError) -> None:
        super().__init__(cause.code, cause.detail, **cause.extra)
        self.cause = cause


class _BarriersAddedError(Exception):
    """Barriers against the optimiser were added to the graph, so verification must start again."""


@dataclass(frozen=True)
class Verdict:
    model: OnnxFiles
    report: dict[str, Any]
    min_sizes: dict[DynamicAxis, int]
    """For these axes, the graph must reject any smaller size."""
    has_barriers: bool
    """Whether the graph needed barriers against the optimiser."""


def verify(lowering: Lowering, lowered: Lowered, probes: Probes) -> Verdict:
    """Raises on a mismatch. If ONNX Runtime's optimiser causes it, adds barriers to the lowered model instead."""
    restarts = 0
    while True:
        with suppress(_BarriersAddedError):
            return Verifier(lowering, lowered, probes, restarts).verify()
        restarts += 1


class Verifier:
    def __init__(self, lowering: Lowering, lowered: Lowered, probes: Probes, restarts: int) -> None:
        self._lowered, self._interface, self._probes, self._restarts = (lowered, lowering.interface, probes, restarts)
        forward = Reference, AutogradDiagnoser if lowering.interface.script.autograd else Diagnoser
        reference, diagnoser = (GradientReference, GradientDiagnoser) if lowering.gradient_signature else forward
        self._reference = reference(lowering, lowered)
        self._diagnoser = diagnoser(lowering, lowered, self._reference)
        self._unreached = dict(lowering.interpreter.branches)
        self._state: dict[str, Any] = {}
        """The model's state after the first example."""
        self._runs, self._error = 0, 0.0
        self._budget = Budget()
        self._caveats: list[str] = []
        self._unstable: list[tuple[ReferenceCall, OutputDifference]] = []
        """The calls whose results differ, but that rounding changes in PyTorch too."""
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
        min_sizes, caveats = self._min_sizes(), self._caveats
        if self._lowered.random_outputs:
            names = ", ".join(map(repr, sorted(self._lowered.random_outputs)))
            caveats.append(f"Random results ({names}) were checked step by step, taking the random draws as given.")
        if unchecked := [call.probe.name for call, gap in self._unstable if not self._check_operators(call, gap)]:
            names = ", ".join(dict.fromkeys(unchecked))
            caveats.append(f"Some probes ({names}) sort values so close that rounding decides, and were not compared.")
        if self._unreached:
            places = "; ".join(list(dict.fromkeys(map(str, self._unreached.values())))[:_MAX_BRANCHES_NAMED])
            checked = check_unreached(self._interface, self._unreached, self._probes, self._diagnoser, self._budget)
            steps = " Its operators were only checked one by one." if checked else ""
            caveats.append(f"No input that was tried reached one side of {places}.{steps} Add an example that does.")
        if self._budget.denied:
            caveats.append(
                f"The limit on verification's work left out {self._budget.denied} further variants of the probes."
            )
        report = success_report(self._runs, self._error, caveats, unfinished=self._budget.denied > 0)
        return Verdict(self._model, report, min_sizes, self._restarts > 0)

    def _check_operators(self, call: ReferenceCall, gap: OutputDifference) -> bool:
        assert call.execution_path is not None
        return self._budget.allows(lockstep_work(call.execution_path)) and self._diagnoser.check_operators(call, gap)

    def _load(self) -> Session:
        try:
            if _has_half_casts(self._lowered.model):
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
        raise self._add_barriers(lambda _: True) or GraphferryError(
            Code.VERIFICATION_FAILED, f"{detail} {_ORT_BUG} {REMEDY}"
        )

    def _add_barriers(self, is_right: Callable[[Session], bool]) -> _BarriersAddedError | None:
        helps = self._restarts < _MAX_RESTARTS and find_barriers(self._lowered.model, is_right)
        return _BarriersAddedError() if helps else None

    def _min_sizes(self) -> dict[DynamicAxis, int]:
        """Finds the axes where size 1 or 0 gives a wrong answer or a crash, and the minimum size to allow for each.

        The kernels of both runtimes have special cases and bugs at those sizes. Rejecting them keeps the axis dynamic.
        """
        minimums = {}
        for axis, probe in self._probes.at_size(1):
            try:
                self._try(probe)
            except GraphferryError:
                if any(example[i].shape[j] == 1 for example in self._interface.examples for i, j in axis.members):
                    raise
                minimums[axis] = 2
        empty = dict(self._probes.at_size(0))
        checks = [partial(self._agrees_or_refuses, probe) for probe in empty.values()]
        verdicts = (
            [False] * len(checks)
            if self._interface.script.has_forks
            else run_isolated(checks, self._session, self._model)
        )
        for (axis, probe), agrees in zip(empty.items(), verdicts, strict=True):
            if not agrees:
                minimums.setdefault(axis, 1)
            elif self._unreached and (call := self._reference.first_accepted(probe, {})):
                self._mark_reached(call)
        return minimums

    def _agrees_or_refuses(self, probe: Probe, session: Session) -> bool:
        if (call := self._reference.first_accepted(probe, {})) is None:
            return True
        try:
            return not first_difference(self._run(session, call), call.expected)
        except GraphferryError:
            return True

    def _try(self, probe: Probe) -> None:
        """A stateful model runs each probe as a first and a second call, and more calls after the first example."""
        if (call := self._reference.first_accepted(probe, {})) is None:
            if probe.is_example:
                self._caveats.append(f"PyTorch failed when it ran {probe.name} again, so that was not compared.")
            return
        self._compare(call)
        if self._state and (second := self._reference.call(replace(probe, is_example=False), call.inputs, self._state)):
            self._compare(second)
        elif self._lowered.state and not self._state:
            state = self._state = call.state_after
            for following in next_calls(self._interface):
                if later := self._reference.first_accepted(following, state):
                    self._compare(later)
                    state = later.state_after

    def _compare(self, call: ReferenceCall) -> None:
        probe = call.probe
        if not probe.is_example and not self._reference.accepts(call.inputs):
            return
        try:
            ours = self._run(self._session, call)
        except GraphferryError as error:
            if isinstance(error, CheckFailedError) and not probe.is_example and not probe.must_run:
                return  # a rejection that names its cause is not a wrong answer
            detail = f"PyTorch runs the model on {call}, but the converted model does not. {error.detail}"
            if self._unoptimised(call) is not None:
                detail = f"{detail.partition(' Check the input')[0]} {_ORT_BUG} {REMEDY}"
                if has_barriers := self._add_barriers(lambda session: self._run(session, call) is not None):
                    raise has_barriers from None
            raise GraphferryError(Code.VERIFICATION_FAILED, detail, probe=probe.name) from None
        self._runs += 1
        self._mark_reached(call)
        if self._agrees(call, ours) and (probe.is_example or probe.other_sizes):
            errors = (largest_error(ours[name], theirs) for name, theirs in call.expected.items() if name in ours)
            self._error = max(self._error, *errors, 0.0)

    def _run(self, session: Session, call: ReferenceCall) -> Results:
        return run(session, self._reference.feed(call), self._interface.limits.seconds * _TIMEOUT_FACTOR)

    def _unoptimised(self, call: ReferenceCall) -> Results | None:
        try:
            return self._run(Session(self._model, optimise=False), call)
        except GraphferryError:
            return None

    def _agrees(self, call: ReferenceCall, ours: Results) -> bool:
        """Returns False if the results differ in a way that PyTorch leaves unspecified. Raises on a mismatch.

        The unoptimised graph is compared with PyTorch first, and then the optimised graph with the unoptimised one.
        """
        differ = partial(first_difference, strict=True)
        if not (gap := differ(ours, call.expected)) or self._diagnoser.is_slight_rounding(call, ours):
            return True
        if self._diagnoser.is_order_of_ties(call, ours):
            return False
        if self._diagnoser.is_unstable_order(call):
            self._unstable.append((call, gap))
            return False
        plain = self._unoptimised(call) or ours
        observed = differ(plain, call.expected)
        is_rounding = not observed or self._diagnoser.is_rounding(call, plain, observed)

        def settled(results: Results) -> Results:
            return self._mask_unspecified(call, results, plain)

        if not (change := differ(settled(ours), plain)):
            return is_rounding and not differ(ours, plain)
        if not _loses_nan(ours, plain, call.expected) and self._diagnoser.within_rounding(call, ours):
            return True
        raise self._add_barriers(lambda session: not differ(settled(self._run(session, call)), plain)) or (
            self._diagnoser.refusal(call, f"In {change[0]}, {change[1]}. {_ORT_BUG} {REMEDY}", change[1], {})
        )

    def _mask_unspecified(self, call: ReferenceCall, ours: Results, plain: Results) -> Results:
        """Copies from `plain` the values that may differ: random results, and NaN in a row with a non-finite input.

        A fused kernel multiplies in another order, which may turn an infinity into NaN.
        """
        inputs, found = tensors_in(call.inputs), dict(ours)
        is_finite = all(tensor.isfinite().all() for tensor in inputs)
        for name, got in ours.items():
            if name in plain and name.partition("[")[0] in self._lowered.random_outputs:
                found[name] = plain[name]
            elif not is_finite and name in plain and (got.shape, got.dtype) == (plain[name].shape, plain[name].dtype):
                found[name] = torch.where(got.isnan() & reached_rows(inputs, plain[name]), plain[name], got)
        return found

    def _mark_reached(self, call: ReferenceCall) -> None:
        for side in call.execution_path.branches if call.execution_path else ():
            self._unreached.pop(side, None)


def _has_half_casts(model: ir.Model) -> bool:
    """Whether the graph casts to or from half precision.

    The optimiser has crashed on such casts, so these graphs get a trial load, which is too slow to do for all.
    """
    half_dtypes = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    casts = (node for node in model.graph.all_nodes() if node.op_type == "Cast")
    return any(value and value.dtype in half_dtypes for node in casts for value in (*node.inputs, *node.outputs))


def _loses_nan(ours: Results, plain: Results, expected: Results) -> bool:
    return any(
        bool((theirs.isnan() & plain[name].isnan() & ours[name].isfinite()).any())
        for name, theirs in expected.items()
        if name in ours and name in plain and ours[name].shape == plain[name].shape == theirs.shape
    )


def run_isolated(checks: Sequence[Callable[[Session], bool]], session: Session | None, model: OnnxFiles) -> list[bool]:
    """Runs checks in a fork, since some kernels crash on an empty tensor. One that raises, crashes or hangs is False.

    The child reuses `session`, which saves loading `model`. That deadlocks if one of the session's threads held a lock
    at the fork, so a slow child is replaced by one that loads its own. The timeout therefore changes no result.
    """

    def run_all() -> list[bool]:
        os.close(2)  # hides the messages of kernels that abort
        own = session or Session(model, threads=1)
        return [_passes(check, own) for check in checks]

    try:
        return run_forked(run_all, _DEADLOCK_SECONDS if session else _TIMEOUT_SECONDS) if checks else []
    except (CrashError, GraphferryError) as error:
        if session and isinstance(error, ForkTimeoutError):
            return run_isolated(checks, None, model)
    return [len(checks) > 1 and run_isolated([check], session, model)[0] for check in checks]  # finds which one crashed


def _passes(check: Callable[[Session], bool], session: Session) -> bool:
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_PER_CHECK)
    try:
        return check(session)
    except Exception:
        return False
