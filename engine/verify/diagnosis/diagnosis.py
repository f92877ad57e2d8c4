"""Classifies a difference from PyTorch as rounding, as an unspecified result, or as a mismatch in one operator."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.backends.onnxruntime.session import Session
from engine.errors import GraphferryError
from engine.importer.interface.interface import PYTORCH_ERRORS
from engine.importer.interface.outputs import pick
from engine.importer.interpreter.builtins import ModelRaisedError
from engine.importer.interpreter.execution_path import Branch, ExecutionPath, LoopLimitError
from engine.importer.interpreter.interpreter import Interpreter, Origin, UnsupportedError
from engine.importer.ir.attributes import cloned
from engine.lower.assemble import Lowered
from engine.lower.lowering import Lowering
from engine.passes.finalise import serialise
from engine.tensors.ports import Datum
from engine.torch_private import tree_map
from engine.verify.calls import (
    OutputDifference,
    Reference,
    ReferenceCall,
    Results,
    as_arrays,
    as_results,
    first_difference,
    run,
)
from engine.verify.compare import Difference, difference, largest_error
from engine.verify.diagnosis.first_divergence import (
    DivergedError,
    Float64Interpreter,
    ForcedLockstep,
    LockstepInterpreter,
    PathChangedError,
)
from engine.verify.diagnosis.instrumented import InstrumentedGraph, assumptions, instrumented_feed
from engine.verify.diagnosis.ordering import StableOrderInterpreter
from engine.verify.diagnosis.rounding import JitterInterpreter, jitter, within_rounding
from engine.verify.report import MismatchError

REMEDY = "This is a fault in the conversion: please report it."
_MAX_STEPS = 50_000
_MAX_TRIALS, _ORDER_TRIALS = 8, 3
_TIMEOUT_SECONDS = 600
_SLIGHT = 1e-3
"""The largest slight error, as a fraction of a result's largest value.

A wrong rule for ties or rounding causes more than this, and jitter could otherwise excuse it.
"""

Intermediates = dict[tuple[int, int], Tensor]


class Diagnoser:
    def __init__(self, lowering: Lowering, lowered: Lowered, reference: Reference) -> None:
        self._lowering, self._lowered, self._reference = lowering, lowered, reference
        self._interface = interface = lowering.interface
        only_tensors = all(entry.kind == "tensor" and not entry.optional for entry in interface.inputs)
        self._is_static = lowering.interpreter.follows_example and only_tensors and not lowered.state
        """Whether one instrumented graph serves for every call, and equals the converted graph but for its outputs."""
        self._instrumented: tuple[object, InstrumentedGraph, Session] | None = None

    def is_slight_rounding(self, call: ReferenceCall, ours: Results) -> bool:
        """A quick test for the usual case, which needs no instrumented graph."""
        return _are_slight(ours, call.expected) and self.within_rounding(call, ours, max_trials=2)

    def is_order_of_ties(self, call: ReferenceCall, ours: Results) -> bool:
        """Whether PyTorch gives our results when it leaves equal values in their order."""
        if not self._orders_on_its_path(call):
            return False
        interpreter = StableOrderInterpreter(self._interface.script, self._interface.limits)
        with suppress(LoopLimitError, ModelRaisedError, *PYTORCH_ERRORS):
            return not first_difference(ours, self._interpret(interpreter, call)[1], strict=True)
        return False

    def is_unstable_order(self, call: ReferenceCall) -> bool:
        """Whether the call sorts values so close that rounding changes which are kept, as in a detector.

        Its results then show nothing, and only `check_operators` can.
        """
        generator = torch.Generator().manual_seed(0)
        for _ in range(_ORDER_TRIALS if self._orders_on_its_path(call) else 0):
            with suppress(LoopLimitError, ModelRaisedError, *PYTORCH_ERRORS):
                if not _are_slight(self._jittered(call, generator), call.expected):
                    return True
        return False

    def _orders_on_its_path(self, call: ReferenceCall) -> bool:
        return not self._is_static and call.execution_path is not None and call.execution_path.has_ordering

    def check_operators(self, call: ReferenceCall, observed: OutputDifference) -> bool:
        """Raises if an operator is wrong. Returns False if they cannot be compared."""
        return self._run_lockstep(call, observed)[0] is not None

    def within_rounding(self, call: ReferenceCall, ours: Results, max_trials: int = _MAX_TRIALS) -> bool:
        generator = torch.Generator().manual_seed(0)
        return within_rounding(ours, call.expected, lambda: self._jittered(call, generator), max_trials, strict=True)

    def is_rounding(self, call: ReferenceCall, ours: Results, observed: OutputDifference) -> bool:
        """Returns False if the cause is an unspecified result or PyTorch's own error. Raises for any other cause."""
        lockstep, lockstep_results = self._run_lockstep(call, observed)
        imprecise = lockstep and lockstep.imprecise
        if lockstep and lockstep.saw_unspecified and not imprecise:
            is_unrelated = self._is_static or lockstep_results is None or self._lowered.random_outputs
            if is_unrelated or not first_difference(ours, lockstep_results or {}):
                return False
        if self.within_rounding(call, ours):
            return True
        if imprecise:
            raise self._diverged(call, imprecise)
        if not first_difference(ours, call.expected):
            return True  # a small difference between larger values that are each accurate

        def accurately() -> Results:
            return self._interpret(Float64Interpreter(self._interface.script, self._interface.limits), call)[1]

        if within_rounding(ours, call.expected, accurately, max_trials=1):
            return False
        raise self._mismatch(call, lockstep.least_accurate[1] if lockstep and self._is_static else None, *observed)

    def check_forced(self, call: ReferenceCall, sides: Collection[Branch]) -> bool:
        """Compares each operator in those of `sides` that the call was forced to take. Returns False if it cannot."""
        assert call.execution_path is not None
        if (graph := self._run_instrumented(call, call.execution_path)) is None:
            return False
        blocks = {node.blocks[0 if side else 1] for node, side in call.execution_path.branches.intersection(sides)}
        lockstep = ForcedLockstep(self._interface.script, call.execution_path.decisions, graph[0], blocks)
        script, arguments = self._interface.script, self._interface.arguments(call.inputs)
        try:
            with script.attributes.holding(call.state), script.calling(arguments) as copies:
                lockstep.run(copies)
        except DivergedError as diverged:
            raise self._diverged(call, diverged) from None
        except (ModelRaisedError, PathChangedError, *PYTORCH_ERRORS):
            return False
        return True

    def _jittered(self, call: ReferenceCall, generator: torch.Generator) -> Results:
        """Jitters the inputs too, to cover an operator that suffers cancellation internally."""
        pairs = zip(self._interface.inputs, call.inputs, strict=True)
        inputs = [
            tree_map(lambda leaf: jitter(leaf, generator, spread=False), datum)
            if entry.kind in ("tensor", "sequence")
            else datum
            for entry, datum in pairs
        ]
        interpreter = JitterInterpreter(self._interface.script, self._interface.limits, generator)
        return self._interpret(interpreter, replace(call, inputs=inputs))[1]

    def _interpret(self, interpreter: Interpreter, call: ReferenceCall) -> tuple[Any, Results]:
        script, arguments = self._interface.script, self._interface.arguments(call.inputs)
        with script.attributes.holding(call.state), script.calling(arguments) as copies:
            result = interpreter.run(copies)
            state = {path: interpreter.get_attribute(*interpreter.locate(path)) for path in self._lowered.state}
            result, state = cloned((result, state))
        return result, self._reference.results(result, state)

    def _run_instrumented(
        self, call: ReferenceCall, execution_path: ExecutionPath
    ) -> tuple[Intermediates, dict[Any, Tensor]] | None:
        """Returns the converted graph's result for each operator, and its final results by path."""
        interface, lowering = self._interface, self._lowering
        if execution_path.steps > _MAX_STEPS and not self._is_static:
            return None
        decisions, axes = execution_path.decisions, lowering.axes if self._is_static else []
        key = None if self._is_static else (decisions, assumptions(interface, call.inputs), call.state and object())
        try:
            if self._instrumented is None or self._instrumented[0] != key:
                self._instrumented = None
                with interface.script.attributes.holding(call.state):
                    graph = InstrumentedGraph(interface, call.inputs, axes, lowering.options, decisions)
                    self._instrumented = key, graph, Session(serialise(graph.model), optimise=False)
            _, graph, session = self._instrumented
            values = run(session, instrumented_feed(interface, call.inputs), _TIMEOUT_SECONDS)
        except (GraphferryError, ModelRaisedError, UnsupportedError):
            return None
        results = {path: values[name] for path, name in graph.results.items() if name in values}
        return {step: values[name] for step, name in graph.intermediates.items()}, results

    def _run_lockstep(
        self, call: ReferenceCall, observed: OutputDifference
    ) -> tuple[LockstepInterpreter | None, Results | None]:
        """Runs PyTorch in lockstep with the converted graph. Its results are None if it took another path."""
        execution_path = call.execution_path or self._interface.execution_path(call.inputs, call.state)
        if (graph := self._run_instrumented(call, execution_path)) is None:
            return None, None
        intermediates, results = graph
        lockstep = LockstepInterpreter(self._interface.script, execution_path.decisions, intermediates)
        try:
            result, lockstep_results = self._interpret(lockstep, call)
        except PathChangedError:
            return lockstep, None
        except DivergedError as diverged:
            raise self._diverged(call, diverged) from None
        except (ModelRaisedError, *PYTORCH_ERRORS):
            raise self._mismatch(call, None, *observed) from None
        if any(difference(ours, pick(result, path)) for path, ours in results.items()):
            # Every step is right, but an in-place write between them is wrong.
            raise self._mismatch(call, None, *observed)
        return lockstep, lockstep_results

    def _diverged(self, call: ReferenceCall, diverged: DivergedError) -> MismatchError:
        return self._mismatch(call, diverged.origin, "its result", diverged.difference)

    def _mismatch(self, call: ReferenceCall, origin: Origin | None, what: str, found: Difference) -> MismatchError:
        culprit = f"The first to diverge is {origin}: in" if origin else "In"
        remedy = f"Replace {origin.op} in the model to convert it now. " if origin else ""
        fields = {"op": origin.op, "module": origin.module, "source": origin.source} if origin else {}
        return self.refusal(call, f"{culprit} {what}, {found}. {remedy}{REMEDY}", found, fields)

    def refusal(
        self, call: ReferenceCall, explanation: str, found: Difference, fields: Mapping[str, str]
    ) -> MismatchError:
        def is_wrong(outputs: Mapping[str, Datum]) -> bool:
            results = as_results(outputs)
            if not call.expected or not results.keys() >= call.expected.keys():
                return False
            ours = {name: results[name] for name in call.expected}
            return not self.within_rounding(call, ours, max_trials=2)

        return MismatchError(
            f"The converted model differs from PyTorch on {call}. {explanation}",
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


def _are_slight(ours: Results, theirs: Results) -> bool:
    return ours.keys() == theirs.keys() and all(_is_slight(ours[name], theirs[name]) for name in theirs)


def _is_slight(got: Tensor, expected: Tensor) -> bool:
    if difference(got, expected) is None:
        return True
    if got.shape != expected.shape or not expected.is_floating_point():
        return False
    return difference(got, expected, slack=_SLIGHT * largest_error(expected, torch.zeros_like(expected))) is None
