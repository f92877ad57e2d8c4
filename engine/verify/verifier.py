"""Runs the probes through PyTorch and through ONNX Runtime, and decides."""

from __future__ import annotations

import faulthandler
import os
import resource
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from engine.errors import Code, GraphferryError
from engine.export.axes import FreeAxis
from engine.lower.assemble import Lowered
from engine.lower.trace import Trace
from engine.runtimes.failures import CheckFailedError
from engine.runtimes.onnx_runtime import OnnxFiles, Session
from engine.verify.calls import Call, Reference, first_difference, run
from engine.verify.compare import largest_error
from engine.verify.gradients import GradientInquiry, GradientReference
from engine.verify.inquiry import REMEDY, Inquiry
from engine.verify.probes import Probe, next_calls, probes, small_probes

BUDGET_SECONDS = 30.0
"""No further probe starts after this long. The examples always run."""
_PATIENCE = 60
"""A loop may take this many times PyTorch's own limit in ONNX Runtime."""
_MOST_NAMED = 3


class OtherSizeFailedError(GraphferryError):
    """The graph is right for the examples, but not at another size that PyTorch takes."""

    def __init__(self, cause: GraphferryError) -> None:
        super().__init__(cause.code, cause.detail, **cause.extra)
        self.cause = cause


@dataclass(frozen=True)
class Verdict:
    report: dict[str, Any]
    warnings: list[dict[str, str]]
    least_sizes: dict[FreeAxis, int]
    """The graph must refuse anything smaller."""


class Verifier:
    def __init__(self, trace: Trace, lowered: Lowered, model: OnnxFiles) -> None:
        self._trace, self._lowered, self._interface = trace, lowered, trace.interface
        self._narrowed = any(warning["code"] == "precision_reduced" for warning in lowered.warnings)
        reference, inquiry = (GradientReference, GradientInquiry) if trace.wiring else (Reference, Inquiry)
        self._reference = reference(trace, lowered)
        self._inquiry = inquiry(trace, lowered, self._reference, narrowed=self._narrowed)
        self._unreached = dict(trace.program.sides)
        self._state: dict[str, Any] = {}
        """What the first example leaves."""
        self._runs, self._error = 0, 0.0
        self._deadline = time.monotonic() + BUDGET_SECONDS
        try:
            self._session = Session(model)
        except GraphferryError as error:
            raise GraphferryError(
                Code.VERIFICATION_FAILED, f"The converted model is unusable. {error.detail} {REMEDY}"
            ) from None

    def verify(self) -> Verdict:
        """A mismatch raises."""
        gaps = []
        for probe in probes(self._trace):
            if not probe.is_example and time.monotonic() > self._deadline:
                gaps.append(f"The {BUDGET_SECONDS:.0f} s for verification ran out before every probe was tried.")
                break
            try:
                self._try(probe)
            except GraphferryError as error:
                if probe.other_sizes:
                    raise OtherSizeFailedError(error) from None
                raise
        least_sizes = self._least_sizes()
        if self._lowered.random_outputs:
            names = ", ".join(map(repr, sorted(self._lowered.random_outputs)))
            gaps.append(f"Random results ({names}) were checked step by step, taking the random draws as given.")
        if self._unreached:
            places = "; ".join(list(dict.fromkeys(map(str, self._unreached.values())))[:_MOST_NAMED])
            gaps.append(f"No input that was tried reached one side of {places}. Add an example that does.")
        report = {"status": "partial" if gaps else "passed", "runs": self._runs, "max_abs_error": self._error}
        warnings = []
        if origin := self._inquiry.nan_dropped:
            detail = (
                f"Where NaN or an infinity reaches {origin}, ONNX Runtime and PyTorch spread it differently. "
                "Finite inputs agree."
            )
            warnings.append({"code": "nan_differs", "detail": detail})
        return Verdict(report | ({"detail": " ".join(gaps)} if gaps else {}), warnings, least_sizes)

    def _least_sizes(self) -> dict[FreeAxis, int]:
        """The axes for which size 1 or 0 gives a wrong answer or a crash, with the least size that the graph may take.

        Kernels on both sides have special cases and faults there. Refusing that size keeps the axis free above it.
        """
        least = {}
        for axis, probe in small_probes(self._trace, 1):
            try:
                if time.monotonic() < self._deadline:
                    self._try(probe)
            except GraphferryError:
                if any(example[i].shape[j] == 1 for example in self._interface.examples for i, j in axis.places):
                    raise
                least[axis] = 2
        for axis, probe in small_probes(self._trace, 0):
            if self._interface.script.has_forks or not _survives(partial(self._agrees_or_refuses, probe)):
                least.setdefault(axis, 1)
            elif self._unreached and (call := self._reference.first_accepted(probe, {})):
                self._note_course(call)
        return least

    def _agrees_or_refuses(self, probe: Probe) -> bool:
        if (call := self._reference.first_accepted(probe, {})) is None:
            return True
        try:
            return not first_difference(run(self._session, self._reference.feed(call), BUDGET_SECONDS), call.expected)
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
            ours = run(self._session, self._reference.feed(call), self._interface.limits.seconds * _PATIENCE)
        except GraphferryError as error:
            if isinstance(error, CheckFailedError) and not probe.is_example and not probe.must_run:
                return  # a refusal with its cause is no wrong answer
            detail = f"PyTorch runs the model on {call}, but the converted model does not. {error.detail}"
            raise GraphferryError(Code.VERIFICATION_FAILED, detail, probe=probe.name) from None
        self._runs += 1
        self._note_course(call)
        symptom = first_difference(ours, call.expected, narrowed=self._narrowed)
        if (not symptom or self._inquiry.is_rounding(call, ours, symptom)) and (probe.is_example or probe.other_sizes):
            errors = (largest_error(ours[name], theirs) for name, theirs in call.expected.items() if name in ours)
            self._error = max(self._error, *errors, 0.0)

    def _note_course(self, call: Call) -> None:
        for side in call.course.sides if call.course else ():
            self._unreached.pop(side, None)


def _survives(test: Callable[[], bool]) -> bool:
    """Runs `test` in a forked process, since some kernels on both sides crash on an empty tensor."""
    child = os.fork()
    if child == 0:
        try:
            signal.alarm(int(BUDGET_SECONDS) + 1)
            faulthandler.disable()
            os.close(2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            torch.set_num_threads(1)  # the parent's threads do not exist here
            os._exit(0 if test() else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0
