"""Checks the served graph on one input, and attributes a difference to the optimiser, a kernel or a rewrite."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from engine.backends.onnxruntime.session import Session
from engine.errors import GraphferryError
from engine.tensors.json_in import MAX_RANK
from engine.verify.uploads.analysis import random_outputs
from engine.verify.uploads.deviation import Deviation, Outputs, deviations, differences
from engine.verify.uploads.evaluator import evaluate, exact_if_wrong
from engine.verify.uploads.feeds import Feed, is_float
from engine.verify.uploads.sessions import UploadGraphs, UploadSessions, jittered, overwrite

RUN_TIMEOUT_SECONDS = 300.0
"""Only guards against a run that hangs."""
_SMALL_BYTES, _SMALL_NODES, _SMALL_ELEMENTS = 8 << 20, 500, 1 << 12
_JITTER_MARGIN = 4
"""A difference counts as rounding if it is at most this many times the difference that jitter causes."""
_NOTICEABLE = 1e-3
"""The smallest change worth a warning, as a fraction of a result's mean magnitude."""


@dataclass(frozen=True)
class UploadProbe:
    name: str
    feed: Feed
    is_ordinary: bool = True


@dataclass(frozen=True)
class Fault:
    """A probe that got a wrong answer, with the right answer."""

    probe: UploadProbe
    expected: Outputs
    allowed: dict[str, float]
    """For each output, the difference that rounding explains."""
    tolerance: float
    detail: str
    caused_by_optimiser: bool = False

    def is_wrong(self, results: Outputs) -> bool:
        if not self.expected.keys() <= results.keys():
            return False
        found = differences(results, self.expected, self.tolerance)
        return any(each.size > self.allowed[name] for name, each in found.items())


def try_run(session: Session | None, feed: Feed) -> Outputs | None:
    """Returns None if the run fails, or if a synthetic shape gave a result more axes than can be served."""
    try:
        results = session.run_within(RUN_TIMEOUT_SECONDS, feed) if session else None
    except GraphferryError:
        return None
    return None if any(getattr(result, "ndim", 0) > MAX_RANK for result in (results or {}).values()) else results


class UploadChecker:
    def __init__(self, graphs: UploadGraphs, sessions: UploadSessions) -> None:
        self._graphs, self._sessions = graphs, sessions
        self.random = random_outputs(graphs.served.graph)
        self._deterministic = [name for name in sessions.served.outputs if name not in self.random]
        self.is_small = len(graphs.files.graph) < _SMALL_BYTES and len(graphs.served.graph) < _SMALL_NODES
        self.is_small &= graphs.files.weights is None
        self.error = 0.0
        self.compared = False
        """Whether any answer was compared with a reference that is independent of our rewritten graph."""
        self.effects: dict[str, str] = {}
        """For each corrected operator, how the correction changes an ordinary result, if it does so noticeably."""
        self.unexplained: list[str] = []
        """The probes whose answer differs from the upload's, where neither rounding nor a fault could be shown."""
        self._is_explained = False
        self._last_allowed: tuple[Feed, dict[str, float]] | None = None

    def _run(self, session: Session | None, feed: Feed) -> Outputs | None:
        results = try_run(session, feed)
        return None if results is None else {name: results[name] for name in self._deterministic}

    def _differences(self, got: Outputs, expected: Outputs) -> dict[str, Deviation]:
        return differences(got, expected, self._sessions.tolerance)

    def check(self, probe: UploadProbe) -> Fault | bool:
        """Returns what is wrong with the answer, or else whether the model accepts the input."""
        sessions, feed = self._sessions, probe.feed
        served, original = self._run(sessions.served, feed), self._run(sessions.original, feed)
        if served is None and original is None and sessions.original:
            return False
        reference, disagrees = original, served is None or original is None or self._differences(served, original)
        if disagrees:
            if (reference := self._run(sessions.unoptimised, feed)) is None:
                if served is not None and original is not None:
                    self.unexplained.append(probe.name)
                return served is not None
            if fault := self._optimiser_fault(probe, served, reference):
                return fault
        assert served is not None and reference is not None
        is_moved = original is not None and bool(self._differences(reference, original))
        needs_explaining = is_moved and probe.is_ordinary and (self.is_small or not self._is_explained)
        if (self.is_small or needs_explaining) and (fault := self._kernel_fault(probe)):
            return fault
        if probe.is_ordinary:
            if original and needs_explaining and (fault := self._explain(probe, reference, original)):
                return fault
            self.compared = self.compared or original is not None or self._evaluator_agrees(feed, served)
            sizes = (
                each.size for each in deviations(served, reference if is_moved else original or reference).values()
            )
            self.error = max(self.error, *(size for size in sizes if np.isfinite(size)), 0.0)
        return True

    def _allowed(self, feed: Feed, results: Outputs) -> dict[str, float]:
        """How far rounding may move each output, estimated by jittering the weights and the inputs."""
        if self._last_allowed and self._last_allowed[0] is feed:
            return self._last_allowed[1]
        random, allowed = np.random.default_rng(0), dict.fromkeys(results, 0.0)
        for session in self._sessions.jittered():
            near = {n: jittered(a, random, self._sessions.jitter) for n, a in feed.items() if is_float(a)}
            for name, each in deviations(self._run(session, feed | near) or results, results).items():
                allowed[name] = max(allowed[name], _JITTER_MARGIN * each.size)
        self._last_allowed = feed, allowed
        return allowed

    def _beyond_rounding(self, probe: UploadProbe, got: Outputs, expected: Outputs, reference: str) -> Fault | None:
        if not (found := self._differences(got, expected)):
            return None
        allowed = self._allowed(probe.feed, self._run(self._sessions.unoptimised, probe.feed) or got)
        for name, each in found.items():
            if each.size > allowed[name]:
                detail = f"in output {name!r}, {each.explanation.format(reference, 'the served graph')}"
                return Fault(probe, expected, allowed, self._sessions.tolerance, detail)
        self._note_unbounded(probe, found, allowed)
        return None

    def _note_unbounded(self, probe: UploadProbe, differing: Collection[str], allowed: Mapping[str, float]) -> None:
        """Where jitter changes an output's shape or its NaNs, it gives no bound that could excuse a difference."""
        if any(np.isinf(allowed[name]) for name in differing):
            self.unexplained.append(probe.name)

    def _optimiser_fault(self, probe: UploadProbe, served: Outputs | None, right: Outputs) -> Fault | None:
        if served is not None and not self._differences(served, right):
            return None
        allowed = self._allowed(probe.feed, right)
        fault = Fault(probe, right, allowed, self._sessions.tolerance, "", caused_by_optimiser=True)
        if served is None or fault.is_wrong(served):
            return fault
        self._note_unbounded(probe, self._differences(served, right), allowed)
        return None

    def _kernel_fault(self, probe: UploadProbe) -> Fault | None:
        """An inexact node counts only if a graph output changes when the node's exact result is substituted."""
        sessions = self._sessions
        if not sessions.evaluable or (intermediates := try_run(sessions.instrumented, probe.feed)) is None:
            return None
        opset, values = sessions.plain.opset_imports[""], {**probe.feed, **intermediates}
        wrong = {
            node: exact for node in sessions.evaluable if (exact := exact_if_wrong(node, opset, values)) is not None
        }
        if not wrong:
            return None
        contents = {str(node.outputs[0].name): exact for node, exact in wrong.items()}
        if (right := self._run(sessions.changed(partial(overwrite, contents=contents)), probe.feed)) is None:
            return None
        names = ", ".join(dict.fromkeys(node.op_type for node in wrong))
        return self._beyond_rounding(probe, {name: intermediates[name] for name in right}, right, f"an exact {names}")

    def _explain(self, probe: UploadProbe, ours: Outputs, original: Outputs) -> Fault | None:
        """Records which corrections change the result. Without the corrections, the graph must match the upload."""
        self._is_explained = True

        def without(names: Collection[str]) -> Outputs | None:
            return self._run(self._sessions.if_it_loads(partial(self._graphs.without, names)), probe.feed)

        corrected = self._graphs.corrected
        uncorrected = without(corrected) if corrected else ours
        names = sorted({*corrected} - self.effects.keys())
        self._record_effects(
            probe, ours, {name: without([name]) if len(corrected) > 1 else uncorrected for name in names}
        )
        if uncorrected is None:
            self.unexplained.append(probe.name)
            return None
        return self._beyond_rounding(probe, uncorrected, original, "the file")

    def _record_effects(self, probe: UploadProbe, ours: Outputs, without: Mapping[str, Outputs | None]) -> None:
        """In a chaotic model any change moves the result, so all but the largest change must exceed that of jitter."""
        moves = [
            (each.size, operator, name, _change(ours[name], before[name], each))
            for operator, before in without.items()
            if before
            for name, each in self._differences(ours, before).items()
            if each.size > _NOTICEABLE * each.scale
        ]
        allowed = self._allowed(probe.feed, ours) if len(moves) > 1 else {}
        for rank, (size, operator, name, change) in enumerate(sorted(moves, reverse=True)):
            if rank == 0 or size > allowed[name]:
                self.effects.setdefault(operator, f"output {name!r} {change}")

    def _evaluator_agrees(self, feed: Feed, served: Outputs) -> bool:
        """For an upload that ONNX Runtime cannot run unchanged. A disagreement may be a bug in the evaluator."""
        elements = sum(value.size for value in feed.values() if isinstance(value, np.ndarray))
        if not self.is_small or self._sessions.has_loops or elements > _SMALL_ELEMENTS:
            return False
        if (results := evaluate(ir.to_proto(self._sessions.plain), feed)) is None:
            return False
        named = dict(zip(self._sessions.served.outputs, results, strict=False))
        arrays = {name: np.asarray(value) if isinstance(value, np.generic) else value for name, value in named.items()}
        return served.keys() <= arrays.keys() and not self._differences(arrays, served)


def _change(ours: Any, before: Any, worst: Deviation) -> str:
    if is_float(ours) and isinstance(before, np.ndarray) and np.isfinite(worst.size):
        new, old = (np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in (ours, before))
        if norm := np.linalg.norm(old):
            return f"by {100 * np.linalg.norm(new - old) / norm:.3g}% RMS, and by up to {worst.size:.3g}"
    return f"({worst.explanation.format('ONNX Runtime', 'the served graph')})"
