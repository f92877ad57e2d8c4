"""Decides whether a difference in the results is a fault, and whose."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from engine.errors import GraphferryError
from engine.export.attributes import cloned
from engine.export.builtins import ModelRaisedError
from engine.export.interface import PYTORCH_ERRORS
from engine.export.replay import Origin, Replay, UnsupportedError
from engine.export.results import pick
from engine.lower.assemble import Lowered
from engine.lower.finish import serialise
from engine.lower.tapped import Tapped, tapped_feed
from engine.lower.trace import Trace
from engine.runtimes.onnx_runtime import Session
from engine.tensors.ports import Datum
from engine.verify.calls import Call, Reference, Results, as_arrays, as_results, first_difference, run
from engine.verify.compare import Difference, difference
from engine.verify.counterexample import MismatchError
from engine.verify.locate import DivergedError, Follower, Jittered, OffCourseError, within_rounding

REMEDY = "This is a fault in the conversion: please report it."
_MOST_STEPS = 50_000
_SECONDS = 600


class Inquiry:
    def __init__(self, trace: Trace, lowered: Lowered, reference: Reference, *, narrowed: bool) -> None:
        self._trace, self._lowered, self._reference, self._narrowed = trace, lowered, reference, narrowed
        self._interface = interface = trace.interface
        only_tensors = all(entry.kind == "tensor" and not entry.optional for entry in interface.inputs)
        self._is_plain = trace.program.follows_example and only_tensors and not lowered.state
        """Whether one tapped graph does for every call, and is the served graph but for its outputs."""
        self._tapped: tuple[Tapped, Session] | None = None
        self.nan_dropped: Origin | str | None = None

    def is_rounding(self, call: Call, ours: Results, symptom: tuple[str, Difference]) -> bool:
        """False where it is an open result or a dropped NaN. Any other cause raises."""
        follower, followed = self._follow(call, symptom)
        if follower:
            self.nan_dropped = self.nan_dropped or follower.nan_dropped
            is_unrelated = self._is_plain or followed is None or self._lowered.random_outputs
            if follower.nan_dropped or (
                follower.open_result
                and (is_unrelated or not first_difference(ours, followed or {}, narrowed=self._narrowed))
            ):
                return False
        generator = torch.Generator().manual_seed(0)

        def rerun() -> Results:
            return self._replay(Jittered(self._interface.script, self._interface.limits, generator), call)[1]

        if not within_rounding(ours, call.expected, rerun, self._narrowed):
            raise self._mismatch(call, follower.least_accurate[1] if follower and self._is_plain else None, *symptom)
        return True

    def _replay(self, replay: Replay, call: Call) -> tuple[Any, Results]:
        arguments = cloned(self._interface.arguments(call.given))
        with self._interface.script.attributes.holding(call.state), torch.no_grad():
            result = replay.run(arguments)
            state = {path: replay.get_attribute(*replay.locate(path)) for path in self._lowered.state}
            result, state = cloned((result, state))
        return result, self._reference.results(result, state)

    def _follow(self, call: Call, symptom: tuple[str, Difference]) -> tuple[Follower | None, Results | None]:
        """PyTorch one step behind the conversion, and its results if it kept to the call's course."""
        interface, trace = self._interface, self._trace
        course = call.course or interface.course(call.given, call.state)
        if course.steps > _MOST_STEPS and not self._is_plain:
            return None, None
        try:
            if self._tapped is None or not self._is_plain:
                with interface.script.attributes.holding(call.state):
                    tapped = Tapped(
                        interface, call.given, trace.axes if self._is_plain else [], trace.target, course.decisions
                    )
                    self._tapped = tapped, Session(serialise(tapped.model), optimise=False)
            tapped, session = self._tapped
            values = run(session, tapped_feed(interface, call.given), _SECONDS)
        except (GraphferryError, ModelRaisedError, UnsupportedError):
            return None, None
        taps = {key: values[name] for key, name in tapped.taps.items()}
        follower = Follower(interface.script, course.decisions, taps, self._narrowed)
        try:
            result, followed = self._replay(follower, call)
        except OffCourseError:
            return follower, None
        except DivergedError as diverged:
            raise self._mismatch(call, diverged.origin, "its result", diverged.difference) from None
        except (ModelRaisedError, *PYTORCH_ERRORS):
            raise self._mismatch(call, None, *symptom) from None
        pairs = ((values[name], pick(result, path)) for path, name in tapped.results.items() if name in values)
        if any(difference(ours, theirs, narrowed=self._narrowed) for ours, theirs in pairs):
            raise self._mismatch(call, None, *symptom)  # every step is right, but a write went astray between them
        return follower, followed

    def _mismatch(self, call: Call, origin: Origin | None, what: str, found: Difference) -> MismatchError:
        def is_wrong(outputs: Mapping[str, Datum]) -> bool:
            results = as_results(outputs)
            shared = results.keys() & call.expected.keys()
            return any(difference(results[name], call.expected[name], narrowed=self._narrowed) for name in shared)

        culprit = f"The first to diverge is {origin}: in" if origin else "In"
        remedy = f"Replace {origin.op} in the model to convert it now. " if origin else ""
        fields = {"op": origin.op, "module": origin.module, "source": origin.source} if origin else {}
        return MismatchError(
            f"The converted model differs from PyTorch on {call}. {culprit} {what}, {found}. {remedy}{REMEDY}",
            as_arrays(self._reference.feed(call)),
            is_wrong,
            mismatch={
                **fields,
                "probe": call.probe.name,
                "index": found.index,
                "expected": str(found.expected),
                "got": str(found.got),
            },
        )
