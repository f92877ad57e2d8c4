"""Runs the float32 graph on sample inputs, and measures rewritten graphs against its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import Code, GraphferryError
from engine.precision.editing import EditableModel
from engine.precision.error import Error, Results, measure
from engine.precision.feeds import Feed, synthetic_inputs, variations
from engine.precision.int8 import add_peak_outputs
from engine.tensors.dtypes import Array
from engine.tensors.ports import TensorSpec
from engine.torch_private import tree_leaves

RUN_TIMEOUT = 60.0
_SMALL_BYTES, _VARIATIONS_IF_SMALL, _VARIATIONS = 1 << 20, 32, 3

Rewrite = Callable[[EditableModel], bool]


class Candidate(NamedTuple):
    files: OnnxFiles
    graph: dict[str, Any]
    error: Error
    openvino: bytes | None = None


class Original:
    """The float32 graph, which has been verified against PyTorch, with the inputs and results to compare with."""

    def __init__(
        self, files: OnnxFiles, description: dict[str, Any], examples: Sequence[Feed], *, varied: bool = True
    ) -> None:
        self.files, self.graph = files, description["graph"]
        self._samples: list[Feed] = []
        self._expected: list[Results] = []
        session, specs = Session(files), [TensorSpec.from_json(entry) for entry in description["inputs"]]
        self._add_runs(session, examples)
        if not self._samples:
            self._add_runs(session, synthetic_inputs(specs))
        if not self._samples:
            raise GraphferryError(
                Code.INPUTS_REQUIRED,
                "The error of a lower precision must be measured, and the model refuses the inputs that were generated "
                "for that. Send real ones in the field 'example'.",
            )
        self._examples = list(self._samples)
        is_small = not files.weights and len(files.graph) + _size(self._samples[0]) < _SMALL_BYTES
        if varied:
            self._add_runs(session, list(variations(self._examples, _VARIATIONS_IF_SMALL if is_small else _VARIATIONS)))
        first, again = self._expected[0], session.run_within(RUN_TIMEOUT, self._samples[0])
        deterministic = [name for name in first if measure([again], [{name: first[name]}]).severity < 1e-5]
        self._expected = [{name: results[name] for name in deterministic} for results in self._expected]
        self.is_measurable, self.runs = bool(deterministic), len(self._samples)

    @property
    def answered(self) -> list[tuple[Feed, Results]]:
        return list(zip(self._samples, self._expected, strict=True))

    def _add_runs(self, session: Session, samples: Sequence[Feed]) -> None:
        for sample in samples:
            with suppress(GraphferryError):
                self._expected.append(session.run_within(RUN_TIMEOUT, sample))
                self._samples.append(sample)

    def rewritten(self, rewrite: Rewrite, files: OnnxFiles | None = None) -> Candidate | None:
        """Rewrites and measures the graph. None if nothing changes, or it does not load, as in an old opset."""
        editable = EditableModel(files or self.files)
        if not rewrite(editable):
            return None
        files, graph = editable.finish()
        del editable
        try:
            session = Session(files)
        except GraphferryError as error:
            if error.code != Code.INVALID_MODEL:
                raise
            return None
        try:
            got = [session.run_within(RUN_TIMEOUT, sample) for sample in self._samples]
        except GraphferryError:
            return Candidate(files, graph, Error(overflows=True))
        return Candidate(files, graph, measure(got, self._expected))

    def peaks(self) -> dict[str, Array]:
        """Calibrates on the examples only, so that the variations are an independent test of the result."""
        editable = EditableModel(self.files)
        if not (outputs := add_peak_outputs(editable)):
            return {}
        session = Session(editable.finish()[0])
        runs = [session.run_within(RUN_TIMEOUT, sample) for sample in self._examples]
        return {
            name: np.max([np.ravel(np.asarray(run[output])) for run in runs], axis=0)
            for name, output in outputs.items()
        }


def _size(sample: Feed) -> int:
    return sum(np.asarray(leaf).nbytes for leaf in tree_leaves(sample))
