"""Writes a region in QDQ form, which ONNX Runtime fuses into uint8 kernels, with a guard for the calibrated range.

The guard tests each row's levels. A row that does not fit is computed again in float32, from the same int8 weights.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from engine.graph.builder import Builder
from engine.passes.nodes import along, inputs_of
from engine.passes.rewriter import attributes_of, unused_prefix
from engine.precision.calibrated.ranges import TOP_LEVEL, Observed, choose_grids
from engine.precision.calibrated.regions import Layer, Region, reads_shape
from engine.precision.calibrated.samples import spaced
from engine.precision.editing import EditableModel, float_constant
from engine.precision.int8 import INT8_MAX, unsaturating_range
from engine.tensors.dtypes import Array

_T = ir.DataType
_MAX_WATCHED, _CLIPPED_SHARE = 16, 4
"""The guard watches up to 16 inner tensors, and one in 4 may clip. A few peaks do on ordinary inputs, harmlessly."""
_FAINT = 4
"""An input is too faint for its levels if its spread is this many times less than the examples' median one."""
_MAX_BIAS = 1 << 30


class _Weights(NamedTuple):
    levels: ir.Value
    scales: Array
    bias: Array


def quantise_regions(
    editable: EditableModel, regions: Sequence[Region], observed: Mapping[str, Observed], *, guarded: bool
) -> None:
    graph = editable.model.graph
    build = Builder(graph, editable.model.opset_imports[""], unused_prefix(editable.model))
    writers = [_RegionWriter(build, region, observed) for region in regions]
    results = {old: new for writer in writers for old, new in writer.results(guarded=guarded).items()}
    graph.extend(build.nodes)
    for writer in writers:
        for layer in writer.region.layers:
            for node in filter(reads_shape, layer.output.consumers()):
                node.replace_input_with(0, writer.levels[layer.output])
    for old, new in results.items():
        new.name, old.name, new.shape = old.name, new.name, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove([node for region in regions for layer in region.layers for node in layer.nodes], safe=True)
    graph.sort()


class _RegionWriter:
    def __init__(self, build: Builder, region: Region, observed: Mapping[str, Observed]) -> None:
        self._build, self.region, self._observed = build, region, observed
        self._grids = choose_grids(region, observed)
        self._rank = region.layers[0].rank
        self._weights = {layer: self._quantised_weights(layer) for layer in region.layers if layer.op_type == "Conv"}
        self._by_channel = {
            x: (build.constant(grid.scale * grid.factors), build.constant(np.full(len(grid.factors), grid.zero)))
            for x in (*region.entries, *region.exits)
            for grid in [self._grids[x]]
        }
        """At the region's boundary, the scales include the channels' factors."""
        self.levels = {x: build.QuantizeLinear(x, *self._by_channel[x], axis=1) for x in region.entries}
        for layer in region.layers:
            build.metadata = layer.nodes[0].metadata_props
            self.levels[layer.output] = self._in_uint8(layer)

    def results(self, *, guarded: bool) -> dict[ir.Value, ir.Value]:
        """The new value for each of the region's exits."""
        build, exits = self._build, self.region.exits
        build.metadata = self.region.layers[-1].nodes[0].metadata_props
        if not guarded:  # Sum stands in for the If: it keeps ONNX Runtime from quantising the next layer too
            return dict(zip(exits, map(build.Sum, self._dequantised()), strict=True))
        fits = self._fits()
        with build.scope():
            usual = build.subgraph([], self._dequantised())
        with build.scope():
            pairs = zip(self._dequantised(), self._in_float(), strict=True)
            by_row = build.subgraph([], [build.Where(fits, *pair) for pair in pairs])
        all_fit = build.cast(build.ReduceMin(build.cast(fits, _T.UINT8), keepdims=0), _T.BOOL)
        results = build.node("If", [all_fit], {"then_branch": usual, "else_branch": by_row}, len(exits))
        for result in results:
            result.dtype = _T.FLOAT
        return dict(zip(exits, results, strict=True))

    def _dequantised(self) -> list[ir.Value]:
        return [self._build.DequantizeLinear(self.levels[y], *self._by_channel[y], axis=1) for y in self.region.exits]

    def _scaled(self, op_type: str, data: ir.Value, x: ir.Value) -> ir.Value:
        return self._build.single(op_type, data, *map(self._build.constant, self._grids[x][:2]))

    def _in_uint8(self, layer: Layer) -> ir.Value:
        build, node, x = self._build, layer.nodes[0], layer.inputs[0]
        if layer.op_type == "MaxPool":
            return build.MaxPool(self.levels[x], **attributes_of(node))
        if layer.op_type == "Pad":
            _, pads, _, axes = inputs_of(node, 4)
            return build.Pad(self.levels[x], pads, self._grids[x].zero, axes)
        inputs = [self._scaled("DequantizeLinear", self.levels[each], each) for each in layer.inputs]
        if layer.op_type == "Conv":
            levels, scales, bias = self._weights[layer]
            steps = scales * self._grids[x].scale
            for data, each in ((levels, scales), (build.constant(np.rint(bias / steps).astype(np.int32)), steps)):
                zeros = build.constant(np.zeros(len(each)), data.dtype)
                inputs.append(build.DequantizeLinear(data, build.constant(each), zeros, axis=0))
        return self._scaled("QuantizeLinear", build.single(layer.op_type, *inputs, **attributes_of(node)), layer.output)

    def _by_weight(self, layer: Layer, per_channel: Array) -> Array:
        """A number for each input channel, in a shape that broadcasts with the convolution's weights."""
        groups = layer.nodes[0].attributes.get_int("group", 1)
        repeats = len(self._grids[layer.output].factors) // groups if groups > 1 else 1
        return np.repeat(per_channel.reshape(groups, -1, *[1] * (self._rank - 2)), repeats, 0)

    def _by_filter(self, per_filter: Array) -> Array:
        return per_filter.reshape(-1, *[1] * (self._rank - 1))

    def _quantised_weights(self, layer: Layer) -> _Weights:
        """The weights and bias from the equalised input to the equalised result."""
        _, source, bias_source = inputs_of(layer.nodes[0], 3)
        weight, bias = float_constant(source), float_constant(bias_source)
        assert weight is not None
        before, after = self._grids[layer.inputs[0]], self._grids[layer.output]
        weight = weight * self._by_weight(layer, before.factors) / self._by_filter(after.factors)
        bias = (0 if bias is None else bias) / after.factors
        terms = np.moveaxis(weight, 1, -1).reshape(len(weight), -1).T  # in the order in which the kernels add them
        is_depthwise = weight.shape[1] == 1 and len(weight) == len(before.factors) > 1  # those add in 32 bits
        limit = np.abs(terms).max(0) if is_depthwise else unsaturating_range(terms)
        # A filter of zeros still needs a scale that can hold its bias.
        scales = np.maximum(limit / (INT8_MAX - 1), (np.abs(bias) + after.scale) / before.scale / _MAX_BIAS)
        # Neighbouring pixels are alike, so each tap's rounding error is carried to the next. That takes a spare level.
        taps = (weight / self._by_filter(scales)).reshape(*weight.shape[:2], -1)
        levels = np.diff(np.rint(taps.cumsum(-1, np.float64)), prepend=0).reshape(weight.shape)
        # Bias correction: rounding the weights shifts the mean of each result, and the bias shifts it back.
        means = self._by_weight(layer, self._observed[str(layer.inputs[0].name)].mean / before.factors)
        shifts = ((levels * self._by_filter(scales) - weight) * means).reshape(len(weight), -1).sum(1)
        stored = self._build.constant(levels.astype(np.int8, order="C"), name=f"{source.name}.int8")
        return _Weights(stored, scales, bias - shifts)

    def _in_float(self) -> list[ir.Value]:
        """The exits from the original nodes. ONNX Runtime widens their weights once, as it loads the model."""
        build, copies = self._build, dict[ir.Value | None, ir.Value]()
        for layer in self.region.layers:
            for node in layer.nodes:
                inputs = [copies.get(x, x) for x in node.inputs]
                if node.op_type == "Conv":
                    levels, scales, _ = self._weights[layer]
                    before, after = self._grids[layer.inputs[0]], self._grids[layer.output]
                    weight = build.Mul(build.cast(levels, _T.FLOAT), self._by_filter(scales * after.factors))
                    inputs[1] = build.Div(weight, self._by_weight(layer, before.factors))
                copies[node.outputs[0]] = build.single(node.op_type, *inputs, **attributes_of(node))
        return [copies[y] for y in self.region.exits]

    def _fits(self) -> ir.Value:
        """For each row, whether its inputs are finite, unclipped and not faint, and few inner tensors are clipped."""
        build, axes = self._build, list(range(1, self._rank))

        def extreme(x: ir.Value, limit: int) -> ir.Value:
            return along(build, "ReduceMax" if limit else "ReduceMin", self.levels[x], axes)

        tests = []
        for x in self.region.entries:
            low, high = (build.cast(extreme(x, limit), _T.FLOAT) for limit in (0, TOP_LEVEL))
            seen, grid = self._observed[str(x.name)], self._grids[x]
            spreads = (seen.high / grid.factors).max(1) - (seen.low / grid.factors).min(1)
            tests += [
                build.Not(build.IsNaN(along(build, "ReduceSum", x, axes))),
                build.Greater(low, 0),
                build.Less(high, TOP_LEVEL),
                build.GreaterOrEqual(build.Sub(high, low), np.median(spreads) / grid.scale / _FAINT),
            ]
        watched = spaced([each.output for each in self.region.layers if self._grids[each.output].limits], _MAX_WATCHED)
        if inner := [(y, limit) for y in watched for limit in self._grids[y].limits]:
            clipped = (build.Equal(build.cast(extreme(y, limit), _T.FLOAT), limit) for y, limit in inner)
            count = build.Sum(*(build.cast(each, _T.FLOAT) for each in clipped))  # it broadcasts a tensor of one row
            tests.append(build.LessOrEqual(count, len(watched) // _CLIPPED_SHARE))
        return reduce(build.And, tests)
