"""One call of a model, as PyTorch answers it and as the converted graph is given it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

from engine.backends.onnxruntime.session import Session
from engine.importer.interface.interface import PYTORCH_ERRORS, Given
from engine.importer.interface.outputs import pick
from engine.importer.interpreter.execution_path import EndlessError, ExecutionPath
from engine.lower.assemble import Lowered
from engine.lower.lowering import Lowering
from engine.tensors.ports import Datum, show_shape
from engine.tensors.torch_arrays import to_array, to_tensor
from engine.torch_private import tree_leaves, tree_map
from engine.verify.compare import Difference, difference
from engine.verify.probes.probes import Probe

Results = dict[str, Tensor]
"""By output. Each item of a sequence has an entry of its own, and an absent output has none."""
Symptom = tuple[str, Difference]
"""Where results differ, and how."""
_UNNAMED = "a further result"


@dataclass(frozen=True)
class Call:
    probe: Probe
    given: Given
    state: Mapping[str, Any]
    """What earlier calls left in the attributes."""
    course: ExecutionPath | None
    expected: Results
    state_after: dict[str, Any]
    upstream: Mapping[str, Tensor]
    """The further inputs of a gradient model."""

    def __str__(self) -> str:
        shown = (
            show_shape(leaf.shape) if leaf.ndim else str(leaf.item())
            for leaf in tree_leaves(self.given)
            if isinstance(leaf, Tensor)
        )
        return f"{self.probe.name} ({', '.join(shown)})" + (", after an earlier call" if self.state else "")


class Reference:
    """PyTorch, in the terms of the graph's inputs and outputs."""

    def __init__(self, trace: Lowering, lowered: Lowered) -> None:
        self.interface, self._lowered = trace.interface, lowered
        self._follow_course = not trace.program.follows_example or trace.interface.script.has_loops
        self._made_up = {output.name for output in trace.wiring.upstream} if trace.wiring else set()

    def first_accepted(self, probe: Probe, state: Mapping[str, Any]) -> Call | None:
        return next(filter(None, (self.call(probe, given, state) for given in probe.tries)), None)

    def call(self, probe: Probe, given: Given, state: Mapping[str, Any]) -> Call | None:
        """None where PyTorch refuses it."""
        interface, attributes = self.interface, self.interface.script.attributes
        try:
            course = interface.course(given, state) if self._follow_course else None
            with attributes.holding(state):
                result, upstream = self._answer(probe, given)
                after = {path: attributes.read(path) for path in self._lowered.state}
        except (KeyError, EndlessError, *PYTORCH_ERRORS):
            return None
        return Call(probe, given, state, course, self.results(result, after), after, upstream)

    def _answer(self, probe: Probe, given: Given) -> tuple[Any, Mapping[str, Tensor]]:
        return self.interface.script.run(self.interface.arguments(given)), {}

    def results(self, result: Any, state: Mapping[str, Any]) -> Results:
        found = _spread({output.name: pick(result, output.path) for output in self._lowered.outputs})
        if len(leaves := [leaf for leaf in tree_leaves(result) if leaf is not None]) > len(found):
            found[_UNNAMED] = pick(leaves[-1], ())
        return found | _spread({self._lowered.state_outputs[name]: datum for name, datum in self._state(state).items()})

    def feed(self, call: Call) -> dict[str, Any]:
        named = self.interface.by_name(call.given) | self._state(call.state) | dict(call.upstream)
        return {value.name: named[value.name] for value in self._lowered.model.graph.inputs if value.name in named}

    def takes(self, given: Given) -> bool:
        """Whether the graph has an input for all that is given, and is given all that it needs."""
        named, inputs = self.interface.by_name(given), self._lowered.model.graph.inputs
        needed = {value.name for value in inputs if not isinstance(value.type, ir.OptionalType)}
        return needed - self._made_up <= named.keys() <= {value.name for value in inputs}

    def _state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        slots = self._lowered.state
        return {name: datum for path, value in state.items() for name, datum in slots[path].split(value).items()}


def _spread(outputs: Mapping[str, Any]) -> Results:
    found: Results = {}
    for name, datum in outputs.items():
        items = {f"{name}[{i}]": item for i, item in enumerate(datum)} if isinstance(datum, list) else {name: datum}
        found |= {key: item for key, item in items.items() if item is not None}
    return found


def as_arrays(feed: Mapping[str, Any]) -> dict[str, Datum]:
    def convert(leaf: Any) -> Any:
        return to_array(leaf) if isinstance(leaf, Tensor) else np.array(leaf, object)

    return {name: tree_map(convert, datum) for name, datum in feed.items()}


def as_results(outputs: Mapping[str, Datum]) -> Results:
    return {name: to_tensor(np.asarray(array)) for name, array in _spread(outputs).items()}


def run(session: Session, feed: Mapping[str, Any], seconds: float) -> Results:
    return as_results(session.run_within(seconds, as_arrays(feed)))


def first_difference(ours: Results, theirs: Results, *, strict: bool = False) -> Symptom | None:
    if ours.keys() != theirs.keys():
        return "the number of results", Difference(len(theirs), len(ours))
    found = ((name, difference(ours[name], theirs[name], strict=strict)) for name in theirs)
    return next(((f"output {name!r}", gap) for name, gap in found if gap), None)
