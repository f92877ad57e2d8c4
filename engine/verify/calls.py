"""Runs the PyTorch model as the reference, and translates between its values and the graph's inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

from engine.backends.onnxruntime.session import Session
from engine.importer.interface.interface import PYTORCH_ERRORS, InputValues
from engine.importer.interface.outputs import pick
from engine.importer.interpreter.execution_path import ExecutionPath, LoopLimitError
from engine.lower.assemble import Lowered
from engine.lower.lowering import Lowering
from engine.lower.signature.state import without_objects
from engine.tensors.ports import Datum, show_shape
from engine.tensors.torch_arrays import to_array, to_tensor
from engine.torch_private import tree_leaves, tree_map
from engine.verify.compare import Difference, difference
from engine.verify.probes.probes import Probe

Results = dict[str, Tensor]
"""By output name. Each item of a sequence has its own entry, and an absent optional output has none."""
OutputDifference = tuple[str, Difference]
"""Where two sets of results differ (as text for a message), and how."""
_UNNAMED = "a further result"


@dataclass(frozen=True)
class ReferenceCall:
    """The inputs of one call that PyTorch accepted, and the results that it gave."""

    probe: Probe
    inputs: InputValues
    state: Mapping[str, Any]
    """The module attributes that earlier calls changed."""
    execution_path: ExecutionPath | None
    expected: Results
    state_after: dict[str, Any]
    upstream: Mapping[str, Tensor]
    """The upstream gradients, which are extra inputs of a gradient model."""

    def __str__(self) -> str:
        shown = (
            show_shape(leaf.shape) if leaf.ndim else str(leaf.item())
            for leaf in tree_leaves(self.inputs)
            if isinstance(leaf, Tensor)
        )
        return f"{self.probe.name} ({', '.join(shown)})" + (", after an earlier call" if self.state else "")


class Reference:
    """Runs the PyTorch model, with inputs and results named as in the converted graph."""

    def __init__(self, lowering: Lowering, lowered: Lowered) -> None:
        self.interface, self._lowered = lowering.interface, lowered
        self._records_path = not lowering.interpreter.follows_example or lowering.interface.script.has_loops
        self._upstream_names = (
            {output.name for output in lowering.gradient_signature.upstream} if lowering.gradient_signature else set()
        )

    def first_accepted(self, probe: Probe, state: Mapping[str, Any]) -> ReferenceCall | None:
        return next(filter(None, (self.call(probe, inputs, state) for inputs in probe.candidates)), None)

    def call(self, probe: Probe, inputs: InputValues, state: Mapping[str, Any]) -> ReferenceCall | None:
        """Returns None if PyTorch rejects the inputs."""
        interface, attributes = self.interface, self.interface.script.attributes
        try:
            execution_path = interface.execution_path(inputs, state) if self._records_path else None
            with attributes.holding(state):
                result, upstream = self._run_model(probe, inputs)
                after = {path: attributes.read(path) for path in self._lowered.state}
        except (KeyError, LoopLimitError, *PYTORCH_ERRORS):
            return None
        return ReferenceCall(probe, inputs, state, execution_path, self.results(result, after), after, upstream)

    def _run_model(self, probe: Probe, inputs: InputValues) -> tuple[Any, Mapping[str, Tensor]]:
        return self.interface.script.run(self.interface.arguments(inputs)), {}

    def results(self, result: Any, state: Mapping[str, Any]) -> Results:
        found = _flatten({output.name: pick(result, output.path) for output in self._lowered.outputs})
        if len(leaves := [leaf for leaf in tree_leaves(result) if leaf is not None]) > len(found):
            found[_UNNAMED] = pick(leaves[-1], ())
        return found | _flatten(
            {self._lowered.state_outputs[name]: datum for name, datum in self._state(state).items()}
        )

    def feed(self, call: ReferenceCall) -> dict[str, Any]:
        named = self.interface.by_name(call.inputs) | self._state(call.state) | dict(call.upstream)
        return {value.name: named[value.name] for value in self._lowered.model.graph.inputs if value.name in named}

    def accepts(self, inputs: InputValues) -> bool:
        """Whether the graph has an input for every value in `inputs`, and gets a value for every required input."""
        named, declared = self.interface.by_name(inputs), self._lowered.model.graph.inputs
        required = {value.name for value in declared if not isinstance(value.type, ir.OptionalType)}
        return required - self._upstream_names <= named.keys() <= {value.name for value in declared}

    def _state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        parts = (self._lowered.state[path].split(without_objects(value)) for path, value in state.items())
        return {name: datum for part in parts for name, datum in part.items()}


def _flatten(outputs: Mapping[str, Any]) -> Results:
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
    return {name: to_tensor(np.asarray(array)) for name, array in _flatten(outputs).items()}


def run(session: Session, feed: Mapping[str, Any], seconds: float) -> Results:
    return as_results(session.run_within(seconds, as_arrays(feed)))


def first_difference(ours: Results, theirs: Results, *, strict: bool = False) -> OutputDifference | None:
    if ours.keys() != theirs.keys():
        return "the number of results", Difference(len(theirs), len(ours))
    found = ((name, difference(ours[name], theirs[name], strict=strict)) for name in theirs)
    return next(((f"output {name!r}", gap) for name, gap in found if gap), None)
