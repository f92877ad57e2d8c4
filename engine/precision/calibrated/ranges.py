"""Observes the tensors on the examples, and chooses each one's scales."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.graph.builder import Builder
from engine.passes.nodes import along
from engine.precision.calibrated.regions import MOVING, Region, connected
from engine.precision.editing import EditableModel
from engine.precision.feeds import Feed
from engine.precision.original import RUN_TIMEOUT
from engine.tensors.dtypes import Array

TOP_LEVEL = 255
_USUAL_DEVIATIONS, _LARGEST_DEVIATIONS = 2, 3
_ENTRY_HEADROOM = 1.1
_MIN_FACTOR = 1 / 8
_SCALE_FREE = ("Conv", "Add", *MOVING)
"""The layers whose tensors may have a factor for each channel. A convolution takes the factors into its weights."""
_TINY = 1e-12


class Observed(NamedTuple):
    """`low` and `high` are [samples, channels], and `mean` is [channels]."""

    low: Array
    high: Array
    mean: Array


class Grid(NamedTuple):
    """In channel c, a level stands for `(level - zero) * scale * factors[c]`. The kernels see only `scale`."""

    scale: np.float32
    zero: np.uint8
    factors: Array
    limits: tuple[int, ...]
    """The levels that show that a value was clipped, other than by the layer's own activation."""


def observe(
    files: OnnxFiles, ranks: Mapping[str, int], sized: Collection[str], samples: Sequence[Feed]
) -> tuple[dict[str, Observed], dict[str, float]]:
    """The statistics of the tensors in `ranks`, and the mean size of those and of `sized`."""
    editable = EditableModel(files)
    graph = editable.model.graph
    values = ir.convenience.create_value_mapping(graph)
    build = Builder(graph, editable.model.opset_imports[""], "observed_")
    reductions = ("ReduceMin", "ReduceMax", "ReduceMean")
    statistics = {
        name: build.Concat(*(along(build, op, values[name], list(range(2, rank))) for op in reductions), axis=2)
        for name, rank in ranks.items()
    }
    counts = {name: build.Size(values[name]) for name in (*ranks, *sized)}
    graph.extend(build.nodes)
    graph.outputs.extend([*statistics.values(), *counts.values()])
    session = Session(editable.finish()[0])
    runs = [session.run_within(RUN_TIMEOUT, sample) for sample in samples]
    sizes = {name: float(np.mean([np.asarray(run[str(y.name)]) for run in runs])) for name, y in counts.items()}
    observed = {}
    for name, output in statistics.items():
        rows = np.concatenate([np.asarray(run[str(output.name)]) for run in runs])
        rows = rows.reshape(*rows.shape[:3])
        if len(rows := rows[np.isfinite(rows).all((1, 2))]):
            observed[name] = Observed(rows[..., 0], rows[..., 1], rows[..., 2].mean(0))
    return observed, sizes


def choose_grids(region: Region, observed: Mapping[str, Observed]) -> dict[ir.Value, Grid]:
    ceilings = dict.fromkeys(region.entries) | {layer.output: layer.ceiling for layer in region.layers}
    bounds = {}
    for x in ceilings:
        # Where the guard lets nothing clip, at an entry and in a short region, more headroom keeps rows in int8.
        headroom = (1 + 2 / (1 + len(region.layers))) * (_ENTRY_HEADROOM if x in region.entries else 1)
        seen = observed[str(x.name)]
        bounds[x] = headroom * _bound(-seen.low), headroom * _bound(seen.high)
    summands = _rectified_summands(region)
    for x, other in summands.items():  # further down than the other goes up, the sum is negative either way
        below, above = bounds[x]
        if len(reach := bounds[other][1]) == len(below):
            bounds[x] = np.minimum(below, reach), above
    factors = _factors(region, {x: np.maximum(*pair) for x, pair in bounds.items()})
    grids = {x: _grid(*bounds[x], factors[x], ceiling) for x, ceiling in ceilings.items()}
    grids |= {x: grids[x]._replace(limits=(TOP_LEVEL,)) for x in summands}
    for layer in region.layers:
        if layer.op_type in MOVING:
            grids[layer.output] = grids[layer.inputs[0]]._replace(factors=factors[layer.output], limits=())
    return grids


def _rectified_summands(region: Region) -> dict[ir.Value, ir.Value]:
    """Maps each result that is only added to another and rectified to that other one, as in a residual block."""
    sums = (layer.inputs for layer in region.layers if layer.op_type == "Add" and layer.ceiling)
    inner = {layer.output for layer in region.layers if layer.op_type == "Conv"} - {*region.exits}
    return {x: other for pair in sums for x, other in (pair, pair[::-1]) if x in inner and len(x.uses()) == 1}


def _bound(peaks: Array) -> Array:
    """How far each channel may go: past its peak, by a margin that grows with the peaks' variation between samples.

    Early layers vary little and need fine levels. In late ones, a channel that no example excited may be the largest.
    """
    peaks = np.maximum(peaks, 0).astype(np.float64)
    deviations = peaks.std(0)
    variation = deviations.mean() / max(peaks.mean(), _TINY)
    margin = _USUAL_DEVIATIONS * np.sqrt(np.mean(deviations**2)) + _LARGEST_DEVIATIONS * variation * deviations.max()
    for_few_samples = peaks.max() / len(peaks) ** 2
    return np.asarray(peaks.max(0) + margin + for_few_samples)


def _factors(region: Region, bounds: Mapping[ir.Value, Array]) -> dict[ir.Value, Array]:
    """Channel equalisation: a channel with a small range gets finer levels. Tensors that are added share factors."""
    links = [(layer.output, *layer.inputs) for layer in region.layers if layer.op_type != "Conv"]
    groups = connected([*links, *((x,) for x in bounds)])
    members = defaultdict(list)
    for x, bound in bounds.items():
        members[groups[x]].append(bound)
    uniform = {number for number, each in members.items() if len(set(map(len, each))) > 1} | {
        groups[layer.output]
        for layer in region.layers
        if layer.op_type not in _SCALE_FREE or np.isfinite(layer.ceiling or np.inf)
    }
    factors = {}
    for x, bound in bounds.items():
        widest = np.ones_like(bound) if groups[x] in uniform else np.max(members[groups[x]], 0) + _TINY
        factors[x] = np.maximum(widest / widest.max(), _MIN_FACTOR).astype(np.float32)
    return factors


def _grid(below: Array, above: Array, factors: Array, ceiling: float | None) -> Grid:
    low, high = (max(float((bound / factors).max()), _TINY) for bound in (below, above))
    if ceiling is not None:  # the ends of the grid do the activation's work
        limits = (TOP_LEVEL,) if high < ceiling else ()
        return Grid(np.float32(min(high, ceiling) / TOP_LEVEL), np.uint8(0), factors, limits)
    scale = (low + high) / (TOP_LEVEL - 3)  # both ends stay unused, even where the examples had only one sign
    return Grid(np.float32(scale), np.uint8(np.ceil(low / scale + 0.5)), factors, (0, TOP_LEVEL))
