"""Judges the served graph's answer to one input, and finds what is behind a difference."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from engine.backends.onnxruntime.session import Session
from engine.errors import GraphferryError
from engine.tensors.json_in import MAX_RANK
from engine.verify.uploads import variants
from engine.verify.uploads.compare import Gap, Results, differences, gaps
from engine.verify.uploads.evaluator import evaluate, exact_if_wrong
from engine.verify.uploads.feeds import Feed, is_float
from engine.verify.uploads.forms import Forms, Sessions
from engine.verify.uploads.graph import random_outputs

SECONDS_A_RUN = 300.0
"""Only a guard against a run that hangs."""
_QUICK_BYTES, _QUICK_NODES, _QUICK_ELEMENTS = 8 << 20, 500, 1 << 12
_AMPLIFIED = 4
"""A difference is rounding if it is at most this many times what jitter causes."""
_VISIBLE = 1e-3
"""Of a result's mean magnitude."""


@dataclass(frozen=True)
class Probe:
    name: str
    feed: Feed
    is_ordinary: bool = True


@dataclass(frozen=True)
class Fault:
    """A wrong answer, and the right one."""

    probe: Probe
    expected: Results
    allowed: dict[str, float]
    """For each output, the difference that rounding explains."""
    rounding: float
    detail: str
    is_optimisers: bool = False

    def is_wrong(self, results: Results) -> bool:
        if not self.expected.keys() <= results.keys():
            return False
        found = differences(results, self.expected, self.rounding)
        return any(gap.size > self.allowed[name] for name, gap in found.items())


def attempt(session: Session | None, feed: Feed) -> Results | None:
    """None too where a made-up shape gave a result more axes than could be served."""
    try:
        results = session.run_within(SECONDS_A_RUN, feed) if session else None
    except GraphferryError:
        return None
    return None if any(getattr(result, "ndim", 0) > MAX_RANK for result in (results or {}).values()) else results


class Inquiry:
    def __init__(self, forms: Forms, sessions: Sessions) -> None:
        self._forms, self._sessions = forms, sessions
        self.random = random_outputs(forms.served.graph)
        self._steady = [name for name in sessions.served.outputs if name not in self.random]
        self.is_quick = len(forms.files.graph) < _QUICK_BYTES and len(forms.served.graph) < _QUICK_NODES
        self.is_quick &= forms.files.weights is None
        self.error = 0.0
        self.compared = False
        """Whether any answer was compared with another than our own graph's."""
        self.moved: dict[str, str] = {}
        """What each correction does to an ordinary result, where that is visible."""
        self._is_explained = False
        self._last_allowed: tuple[Feed, dict[str, float]] | None = None

    def _run(self, session: Session | None, feed: Feed) -> Results | None:
        results = attempt(session, feed)
        return None if results is None else {name: results[name] for name in self._steady}

    def _differences(self, got: Results, expected: Results) -> dict[str, Gap]:
        return differences(got, expected, self._sessions.rounding)

    def judge(self, probe: Probe) -> Fault | bool:
        """Whether the model takes the input, or else what is wrong with its answer."""
        sessions, feed = self._sessions, probe.feed
        served, original = self._run(sessions.served, feed), self._run(sessions.original, feed)
        if served is None and original is None and sessions.original:
            return False
        reference, is_disputed = original, served is None or original is None or self._differences(served, original)
        if is_disputed:
            if (reference := self._run(sessions.unoptimised, feed)) is None:
                return served is not None
            if fault := self._optimiser_fault(probe, served, reference):
                return fault
        assert served is not None and reference is not None
        is_moved = original is not None and bool(self._differences(reference, original))
        needs_explaining = is_moved and probe.is_ordinary and (self.is_quick or not self._is_explained)
        if (self.is_quick or needs_explaining) and (fault := self._kernel_fault(probe)):
            return fault
        if probe.is_ordinary:
            if original and needs_explaining and (fault := self._explain(probe, reference, original)):
                return fault
            self.compared = self.compared or original is not None or self._evaluator_agrees(feed, served)
            sizes = (gap.size for gap in gaps(served, reference if is_moved else original or reference).values())
            self.error = max(self.error, *(size for size in sizes if np.isfinite(size)), 0.0)
        return True

    def _allowed(self, feed: Feed, results: Results) -> dict[str, float]:
        """How far rounding may move each result, judged by jittering the weights and the inputs."""
        if self._last_allowed and self._last_allowed[0] is feed:
            return self._last_allowed[1]
        random, allowed = np.random.default_rng(0), dict.fromkeys(results, 0.0)
        for session in self._sessions.jittered():
            near = {n: variants.jittered(a, random, self._sessions.jitter) for n, a in feed.items() if is_float(a)}
            for name, gap in gaps(self._run(session, feed | near) or results, results).items():
                allowed[name] = max(allowed[name], _AMPLIFIED * gap.size)
        self._last_allowed = feed, allowed
        return allowed

    def _beyond_rounding(self, probe: Probe, got: Results, expected: Results, reference: str) -> Fault | None:
        if not (found := self._differences(got, expected)):
            return None
        allowed = self._allowed(probe.feed, self._run(self._sessions.unoptimised, probe.feed) or got)
        for name, gap in found.items():
            if gap.size > allowed[name]:
                detail = f"in output {name!r}, {gap.account.format(reference, 'the served graph')}"
                return Fault(probe, expected, allowed, self._sessions.rounding, detail)
        return None

    def _optimiser_fault(self, probe: Probe, served: Results | None, right: Results) -> Fault | None:
        if served is not None and not self._differences(served, right):
            return None
        allowed = self._allowed(probe.feed, right)
        fault = Fault(probe, right, allowed, self._sessions.rounding, "", is_optimisers=True)
        return fault if served is None or fault.is_wrong(served) else None

    def _kernel_fault(self, probe: Probe) -> Fault | None:
        """A node that is inexact is a fault only if an output changes when the node's right result is put in."""
        sessions = self._sessions
        if not sessions.trusted or (taps := attempt(sessions.tapped, probe.feed)) is None:
            return None
        opset, values = sessions.plain.opset_imports[""], {**probe.feed, **taps}
        wrong = {node: exact for node in sessions.trusted if (exact := exact_if_wrong(node, opset, values)) is not None}
        if not wrong:
            return None
        contents = {str(node.outputs[0].name): exact for node, exact in wrong.items()}
        if (right := self._run(sessions.changed(partial(variants.overwrite, contents=contents)), probe.feed)) is None:
            return None
        names = ", ".join(dict.fromkeys(node.op_type for node in wrong))
        return self._beyond_rounding(probe, {name: taps[name] for name in right}, right, f"an exact {names}")

    def _explain(self, probe: Probe, ours: Results, original: Results) -> Fault | None:
        """Notes which corrections move the result. Without any, the change of opset must keep it."""
        self._is_explained = True

        def without(names: Collection[str]) -> Results | None:
            return self._run(self._sessions.if_it_loads(partial(self._forms.without, names)), probe.feed)

        corrected = self._forms.corrected
        uncorrected = without(corrected) if corrected else ours
        names = sorted({*corrected} - self.moved.keys())
        self._note(probe, ours, {name: without([name]) if len(corrected) > 1 else uncorrected for name in names})
        return self._beyond_rounding(probe, uncorrected, original, "the file") if uncorrected else None

    def _note(self, probe: Probe, ours: Results, without: Mapping[str, Results | None]) -> None:
        """In a chaotic model any change moves the result, so all but the largest must move it more than jitter does."""
        moves = [
            (gap.size, operator, name, _change(ours[name], before[name], gap))
            for operator, before in without.items()
            if before
            for name, gap in self._differences(ours, before).items()
            if gap.size > _VISIBLE * gap.scale
        ]
        allowed = self._allowed(probe.feed, ours) if len(moves) > 1 else {}
        for rank, (size, operator, name, change) in enumerate(sorted(moves, reverse=True)):
            if rank == 0 or size > allowed[name]:
                self.moved.setdefault(operator, f"output {name!r} {change}")

    def _evaluator_agrees(self, feed: Feed, served: Results) -> bool:
        """For a file that ONNX Runtime cannot run as it is. A disagreement may be the evaluator's fault."""
        elements = sum(value.size for value in feed.values() if isinstance(value, np.ndarray))
        if not self.is_quick or self._sessions.has_loops or elements > _QUICK_ELEMENTS:
            return False
        if (results := evaluate(ir.to_proto(self._sessions.plain), feed)) is None:
            return False
        named = dict(zip(self._sessions.served.outputs, results, strict=False))
        arrays = {name: np.asarray(value) if isinstance(value, np.generic) else value for name, value in named.items()}
        return served.keys() <= arrays.keys() and not self._differences(arrays, served)


def _change(ours: object, before: object, gap: Gap) -> str:
    if isinstance(ours, np.ndarray) and isinstance(before, np.ndarray) and is_float(ours) and np.isfinite(gap.size):
        new, old = (np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in (ours, before))
        if norm := np.linalg.norm(old):
            return f"by {100 * np.linalg.norm(new - old) / norm:.3g}% RMS, and by up to {gap.size:.3g}"
    return f"({gap.account.format('ONNX Runtime', 'the served graph')})"


def listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, sorted(names)))
