"""The entry point: runs in int8 the convolutions that it makes faster, except those whose rounding hurts most."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from engine.backends.onnxruntime.session import OnnxFiles
from engine.precision.calibrated.ranges import observe
from engine.precision.calibrated.regions import Region, find_layers, find_regions
from engine.precision.calibrated.rewrite import quantise_regions
from engine.precision.calibrated.samples import spaced, split_samples
from engine.precision.editing import EditableModel
from engine.precision.feeds import Feed
from engine.precision.int8 import compute_in_int8, linear_weight
from engine.precision.original import Candidate, Original
from engine.tensors.dtypes import Array

_PER_CHANNEL_OPSET = 13
_ELEMENT_COST, _REGION_COST = 150, 1e7
"""A region pays if it has this many multiplications for each element that it converts, and this many for its guard."""
_MIN_SHARE = 0.2
"""With less of the model's multiplications in them, faster convolutions would hardly show."""
_BY_ROW_SHARE = 0.25
"""Linear layers with up to this share take a scale for each row, which is slower but lets the model batch."""
_GOAL, _LIMIT, _HURTS = 0.05, 0.1, 2
"""Above the first error, layers that cause twice their share of it stay in float32. Above the second, others too."""
_MAX_HELD_OUT_ERROR = 0.2
_MAX_TRIALS, _TRIAL_SAMPLES = 16, 4

_IN_FLOAT = ". Its convolutions compute in float32"
_NO_EXAMPLES = (
    f"{_IN_FLOAT}. Send about 32 real inputs as examples, and at least 2 that differ: those of a convolutional network "
    "are then calibrated to run in int8, which is faster on a CPU, and its requests can be batched"
)
_NO_GAIN = f"{_IN_FLOAT}, since at the examples' size int8 would not make the model faster"
_INACCURATE = f"{_IN_FLOAT}, since int8 changed the results too much. More examples, or more typical ones, may help"


def calibrate(
    files: OnnxFiles, description: dict[str, Any], examples: Sequence[Feed]
) -> tuple[tuple[Candidate, Original] | None, str]:
    """The calibrated model and what it was measured against, if there is one, and sentences to add to the reply."""
    has_convolutions = any(node["op_type"] == "Conv" for node in description["graph"]["nodes"])
    if not has_convolutions or files.weights:  # with a data file, weights are not prepacked for the fast kernels
        return None, _IN_FLOAT * has_convolutions
    editable = EditableModel(files)
    if not find_layers(editable.model.graph):
        return None, ""
    if editable.model.opset_imports[""] < _PER_CHANNEL_OPSET:
        return None, f"{_IN_FLOAT}. To calibrate them, send real examples and an 'opset' from {_PER_CHANNEL_OPSET} on"
    samples, held_out = split_samples(files, examples)
    if not samples:
        return None, _NO_EXAMPLES
    plan = _Plan(files, editable.model.graph, samples)
    if not plan.in_int8 and not plan.by_row:
        return None, _NO_GAIN
    trial = Original(files, description, spaced(samples, _TRIAL_SAMPLES), varied=False)
    if not trial.is_measurable:
        return None, _IN_FLOAT
    if plan.in_int8:
        plan.spare_sensitive_layers(trial)
        if not plan.in_int8:
            return None, _INACCURATE
    # The guard sends unusual inputs to float32, which would flatter the error. So it is measured without the guard too.
    rewrite = partial(plan.rewrite, peaks=trial.peaks())
    bare = Original(files, description, held_out, varied=False).rewritten(partial(rewrite, guarded=False))
    original = Original(files, description, held_out)
    chosen = original.rewritten(partial(rewrite, guarded=True))
    if not bare or not chosen or (error := bare.error | chosen.error).severity > _MAX_HELD_OUT_ERROR:
        return None, _INACCURATE
    note = (
        f". {len(plan.in_int8)} of its {len(plan.work)} convolutions run in int8, calibrated on {len(samples)} of the "
        f"examples' inputs and measured on {len(held_out)} more. An input that leaves the calibrated range is computed "
        "again in float32, which is slower"
    )
    return (chosen._replace(error=error), original), note if plan.in_int8 else _NO_GAIN


class _Plan:
    """Which convolutions run in int8. Each is known by its `Layer.name`."""

    def __init__(self, files: OnnxFiles, graph: ir.Graph, samples: Sequence[Feed]) -> None:
        self._graph = graph
        layers = find_layers(graph)
        linear = [(x, w.shape[1]) for node in graph if (w := linear_weight(node)) is not None and (x := node.inputs[0])]
        ranks = {str(x.name): layer.rank for layer in layers for x in (*layer.inputs, layer.output)}
        self._observed, self._sizes = observe(files, ranks, [str(x.name) for x, _ in linear], samples)
        self.work = {each.name: self._size(each.output) * each.terms for each in layers if each.op_type == "Conv"}
        """The multiplications of each convolution."""
        linear_work = sum(self._size(x) * width for x, width in linear)
        self._total_work = linear_work + sum(self.work.values())
        self.by_row = 0 < linear_work <= _BY_ROW_SHARE * self._total_work
        self._sensitive: set[str] = set()
        self.in_int8 = self._worthwhile()

    def _size(self, x: ir.Value) -> float:
        return self._sizes[str(x.name)]

    def _work_of(self, names: Collection[str]) -> float:
        return sum(self.work[name] for name in names)

    def _regions(self, graph: ir.Graph, names: Collection[str]) -> list[Region]:
        return find_regions(graph, find_layers(graph, self.work.keys() - names))

    def _worthwhile(self) -> list[str]:
        """The convolutions of the regions that save more than it costs to enter and leave them."""
        chosen = []
        for region in self._regions(self._graph, self.work.keys() - self._sensitive):
            names = [layer.name for layer in region.layers if layer.op_type == "Conv"]
            cost = _REGION_COST + _ELEMENT_COST * sum(map(self._size, (*region.entries, *region.exits)))
            tensors = (*region.entries, *(layer.output for layer in region.layers))
            if self._work_of(names) > cost and all(x.name in self._observed for x in tensors):
                chosen += names
        return chosen if self._work_of(chosen) > _MIN_SHARE * self._total_work else []

    def spare_sensitive_layers(self, trial: Original) -> None:
        """Quantises each stretch of layers alone to see what it adds to the error. The squares roughly add up."""

        def squared_error(names: Collection[str]) -> float:
            candidate = trial.rewritten(partial(self._quantise, names=names, guarded=False))
            return min(candidate.error.severity if candidate else math.inf, 1) ** 2

        if (whole := squared_error(self.in_int8)) <= _GOAL**2:
            return
        stretches = np.array_split(self.in_int8, min(len(self.in_int8), _MAX_TRIALS))
        errors = {names: squared_error(names) for names in (tuple(each.tolist()) for each in stretches)}
        total, work = sum(errors.values()), self._work_of(self.in_int8)
        left = total
        for names in sorted(errors, key=lambda names: -errors[names] / (self._work_of(names) or 1)):
            hurts = errors[names] * work > _HURTS * total * self._work_of(names)
            if left <= 0 or left * whole / total <= (_GOAL if hurts else _LIMIT) ** 2:
                break
            self._sensitive.update(names)
            left -= errors[names]
        self.in_int8 = self._worthwhile()

    def _quantise(self, editable: EditableModel, names: Collection[str], *, guarded: bool) -> bool:
        quantise_regions(editable, self._regions(editable.model.graph, names), self._observed, guarded=guarded)
        return True

    def rewrite(self, editable: EditableModel, peaks: Mapping[str, Array], *, guarded: bool) -> bool:
        """Quantises the chosen convolutions, and then the rest of the model as it would be without calibration."""
        self._quantise(editable, self.in_int8, guarded=guarded)
        compute_in_int8(editable, peaks, self._sensitive, by_row=self.by_row)
        return True
