"""Decides whether a difference in the results is a fault, and whose."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.backends.onnxruntime.session import Session
from engine.errors import GraphferryError
from engine.importer.interface.interface import PYTORCH_ERRORS
from engine.importer.interface.outputs import pick
from engine.importer.interpreter.builtins import ModelRaisedError
from engine.importer.interpreter.execution_path import ExecutionPath, Side
from engine.importer.interpreter.interpreter import Interpreter, Origin, UnsupportedError
from engine.importer.ir.attributes import cloned
from engine.lower.assemble import Lowered
from engine.lower.lowering import Lowering
from engine.passes.finalise import serialise
from engine.tensors.ports import Datum
from engine.torch_private import tree_map
from engine.verify.calls import Call, Reference, Results, Symptom, as_arrays, as_results, first_difference, run
from engine.verify.compare import Difference, difference, largest_error
from engine.verify.counterexample import MismatchError
from engine.verify.diagnosis.first_divergence import Accurate, DivergedError, Follower, ForcedFollower, OffCourseError
from engine.verify.diagnosis.instrumented import Tapped, tapped_feed, tapped_for
from engine.verify.diagnosis.rounding import Jittered, jitter, within_rounding

REMEDY = "This is a fault in the conversion: please report it."
_MOST_STEPS = 50_000
_MOST_TRIALS = 8
_SECONDS = 600
_SLIGHT = 1e-3
"""Of a result's largest value. A wrong tie or rounding rule, which other rounding would imitate, moves it further."""

Taps = dict[tuple[int, int], Tensor]


class Inquiry:
    def __init__(self, trace: Lowering, lowered: Lowered, reference: Reference) -> None:
        self._trace, self._lowered, self._reference = trace, lowered, reference
        self._interface = interface = trace.interface
        only_tensors = all(entry.kind == "tensor" and not entry.optional for entry in interface.inputs)
        self._is_plain = trace.program.follows_example and only_tensors and not lowered.state
        """Whether one tapped graph does for every call, and is the served graph but for its outputs."""
        self._tapped: tuple[object, Tapped, Session] | None = None

    def is_slight_rounding(self, call: Call, ours: Results) -> bool:
        """The usual case, which needs no second graph."""
        return ours.keys() == call.expected.keys() and (
            all(_is_slight(ours[name], theirs) for name, theirs in call.expected.items())
            and self.within_rounding(call, ours, most_trials=2)
        )

    def within_rounding(self, call: Call, ours: Results, most_trials: int = _MOST_TRIALS) -> bool:
        generator = torch.Generator().manual_seed(0)
        return within_rounding(ours, call.expected, lambda: self._jittered(call, generator), most_trials, strict=True)

    def is_rounding(self, call: Call, ours: Results, symptom: Symptom) -> bool:
        """False where it is an open result, or PyTorch's own error. Any other cause raises."""
        follower, followed = self._follow(call, symptom)
        imprecise = follower and follower.imprecise
        if follower and follower.open_result and not imprecise:
            is_unrelated = self._is_plain or followed is None or self._lowered.random_outputs
            if is_unrelated or not first_difference(ours, followed or {}):
                return False
        if self.within_rounding(call, ours):
            return True
        if imprecise:
            raise self._diverged(call, imprecise)
        if not first_difference(ours, call.expected):
            return True  # a small difference of larger values, each of which is accurate

        def accurately() -> Results:
            return self._replay(Accurate(self._interface.script, self._interface.limits), call)[1]

        if within_rounding(ours, call.expected, accurately, most_trials=1):
            return False
        raise self._mismatch(call, follower.least_accurate[1] if follower and self._is_plain else None, *symptom)

    def check_forced(self, call: Call, sides: Collection[Side]) -> bool:
        """Compares each operator on these sides, which the call's course was forced to take. False if it cannot."""
        assert call.course is not None
        if (tapped := self._run_tapped(call, call.course)) is None:
            return False
        blocks = {node.blocks[0 if side else 1] for node, side in sides}
        follower = ForcedFollower(self._interface.script, call.course.decisions, tapped[0], blocks)
        try:
            with self._interface.script.attributes.holding(call.state), torch.no_grad():
                follower.run(cloned(self._interface.arguments(call.given)))
        except DivergedError as diverged:
            raise self._diverged(call, diverged) from None
        except (ModelRaisedError, *PYTORCH_ERRORS):
            return False
        return True

    def _jittered(self, call: Call, generator: torch.Generator) -> Results:
        """The inputs move too, for the sake of an operator that cancels them inside itself."""
        pairs = zip(self._interface.inputs, call.given, strict=True)
        given = [
            tree_map(lambda leaf: jitter(leaf, generator, spread=False), datum)
            if entry.kind in ("tensor", "sequence")
            else datum
            for entry, datum in pairs
        ]
        replay = Jittered(self._interface.script, self._interface.limits, generator)
        return self._replay(replay, replace(call, given=given))[1]

    def _replay(self, replay: Interpreter, call: Call) -> tuple[Any, Results]:
        arguments = cloned(self._interface.arguments(call.given))
        with self._interface.script.attributes.holding(call.state), torch.no_grad():
            result = replay.run(arguments)
            state = {path: replay.get_attribute(*replay.locate(path)) for path in self._lowered.state}
            result, state = cloned((result, state))
        return result, self._reference.results(result, state)

    def _run_tapped(self, call: Call, course: ExecutionPath) -> tuple[Taps, dict[Any, Tensor]] | None:
        """The conversion's result for each operator, and its own results by path."""
        interface, trace = self._interface, self._trace
        if course.steps > _MOST_STEPS and not self._is_plain:
            return None
        key = None if self._is_plain else (course.decisions, tapped_for(interface, call.given), call.state and object())
        try:
            if self._tapped is None or self._tapped[0] != key:
                self._tapped = None
                with interface.script.attributes.holding(call.state):
                    tapped = Tapped(
                        interface, call.given, trace.axes if self._is_plain else [], trace.target, course.decisions
                    )
                    self._tapped = key, tapped, Session(serialise(tapped.model), optimise=False)
            _, tapped, session = self._tapped
            values = run(session, tapped_feed(interface, call.given), _SECONDS)
        except (GraphferryError, ModelRaisedError, UnsupportedError):
            return None
        results = {path: values[name] for path, name in tapped.results.items() if name in values}
        return {step: values[name] for step, name in tapped.taps.items()}, results

    def _follow(self, call: Call, symptom: Symptom) -> tuple[Follower | None, Results | None]:
        """PyTorch one step behind the conversion, and its results if it kept to the call's course."""
        course = call.course or self._interface.course(call.given, call.state)
        if (tapped := self._run_tapped(call, course)) is None:
            return None, None
        taps, results = tapped
        follower = Follower(self._interface.script, course.decisions, taps)
        try:
            result, followed = self._replay(follower, call)
        except OffCourseError:
            return follower, None
        except DivergedError as diverged:
            raise self._diverged(call, diverged) from None
        except (ModelRaisedError, *PYTORCH_ERRORS):
            raise self._mismatch(call, None, *symptom) from None
        if any(difference(ours, pick(result, path)) for path, ours in results.items()):
            raise self._mismatch(call, None, *symptom)  # every step is right, but a write went astray between them
        return follower, followed

    def _diverged(self, call: Call, diverged: DivergedError) -> MismatchError:
        return self._mismatch(call, diverged.origin, "its result", diverged.difference)

    def _mismatch(self, call: Call, origin: Origin | None, what: str, found: Difference) -> MismatchError:
        culprit = f"The first to diverge is {origin}: in" if origin else "In"
        remedy = f"Replace {origin.op} in the model to convert it now. " if origin else ""
        fields = {"op": origin.op, "module": origin.module, "source": origin.source} if origin else {}
        return self.refusal(call, f"{culprit} {what}, {found}. {remedy}{REMEDY}", found, fields)

    def refusal(self, call: Call, account: str, found: Difference, fields: Mapping[str, str]) -> MismatchError:
        def is_wrong(outputs: Mapping[str, Datum]) -> bool:
            results = as_results(outputs)
            if not call.expected or not results.keys() >= call.expected.keys():
                return False
            ours = {name: results[name] for name in call.expected}
            return not self.within_rounding(call, ours, most_trials=2)

        return MismatchError(
            f"The converted model differs from PyTorch on {call}. {account}",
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


def _is_slight(got: Tensor, expected: Tensor) -> bool:
    if difference(got, expected) is None:
        return True
    if got.shape != expected.shape or not expected.is_floating_point():
        return False
    return difference(got, expected, slack=_SLIGHT * largest_error(expected, torch.zeros_like(expected))) is None
