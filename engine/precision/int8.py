"""Dynamic int8 quantisation in standard operators: int8 weights, and linear layers that quantise their input.

ONNX Runtime's `quantize_dynamic` builds the same layers, but does not handle outliers, avoids saturation by dropping
one bit of every weight, and gives convolutions a kernel that is slower than the float32 one.
Convolutions are quantised in `calibrated/`.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from engine.graph.builder import Builder
from engine.passes.nodes import along
from engine.passes.rewriter import attributes_of
from engine.precision.editing import EditableModel, float_constant
from engine.precision.float16 import WEIGHTED, joins_weights_and_bias
from engine.tensors.dtypes import Array

_FLOAT = ir.DataType.FLOAT
INT8_MAX = 127
_DYNAMIC_OPSET = 11
_MIN_BY_ROW = 1 << 16
"""With fewer weights, a scale for each row costs more than int8 saves."""
_MAX_OUTLIERS, _OUTLIER_SHARE, _OUTLIER_RATIO = 8, 16, 3.0
"""At most 8 features, and one in 16, count as outliers, and only if the largest is over three times all the rest."""
_SMOOTHING = 0.6
"""The power of an outlier's excess that is moved from the input into the weights."""


def add_peak_outputs(editable: EditableModel) -> dict[str, str]:
    """Adds a graph output with the per-feature maximum of |x| for each linear layer's input. Maps x's name to it."""
    graph = editable.model.graph
    build = Builder(graph, editable.model.opset_imports.get("", 0), "peak_")
    peaks = {}
    for node in graph:
        if (x := node.inputs[0] if node.inputs else None) and (weight := linear_weight(node)) is not None:
            rows = build.Abs(build.Reshape(x, [-1, len(weight)]))
            peaks[str(x.name)] = along(build, "ReduceMax", rows, [0])
    graph.extend(build.nodes)
    graph.outputs.extend(peaks.values())
    return {name: str(peak.name) for name, peak in peaks.items()}


def compute_in_int8(
    editable: EditableModel, peaks: Mapping[str, Array], in_float: Collection[str] = (), *, by_row: bool = False
) -> bool:
    """`peaks` has each feature's largest magnitude, by the name of a linear layer's input.

    The nodes whose results are named in `in_float` are left alone. `by_row` gives each row of an input its own scale.
    """
    replace = _Quantiser(peaks, by_row=by_row).replace
    return editable.rewrite(lambda build, node: [] if node.outputs[0].name in in_float else replace(build, node))


def store_in_int8(editable: EditableModel) -> bool:
    """Stores the weights in int8 but computes in float32. ONNX Runtime widens them once, as it loads the model."""
    return editable.rewrite(_Quantiser(None).replace)


class _Quantiser:
    def __init__(self, peaks: Mapping[str, Array] | None, *, by_row: bool = False) -> None:
        self._peaks, self._by_row = peaks, by_row
        self._stored: dict[tuple[ir.Value, int], tuple[ir.Value, ir.Value]] = {}
        self._quantised: dict[Hashable, Sequence[ir.Value]] = {}

    def replace(self, build: Builder, node: ir.Node) -> Sequence[ir.Value]:
        attributes = attributes_of(node)
        if node.op_type == "Gather" and not attributes.get("axis") and (table := self._store(build, node.inputs[0], 0)):
            levels, scales = (build.Gather(part, node.inputs[1]) for part in table)
            return [build.Mul(build.cast(levels, _FLOAT), scales)]
        weight = linear_weight(node) if build.opset >= _DYNAMIC_OPSET else None
        if self._peaks is not None and weight is not None and not (self._by_row and weight.size < _MIN_BY_ROW):
            return [self._linear(build, node, weight, self._peaks)]
        if node.op_type == "Gelu" and self._peaks is not None and _feeds_only_linear_layers(node.outputs[0]):
            return [build.Gelu(*node.inputs, approximate="tanh")]  # faster, and its error is far below an int8 step
        if joins_weights_and_bias(node):
            parts = self._store(build, node.inputs[0], 1)
            restored = parts and build.Mul(build.cast(parts[0], _FLOAT), parts[1])
            return [build.Concat(restored, *node.inputs[1:], **attributes)] if restored else []
        if node.op_type not in WEIGHTED:
            return []
        # A bias is left alone: it is small, and its error would reach every result.
        count = {"LSTM": 3, "GRU": 3, "RNN": 3, "Einsum": len(node.inputs)}.get(node.op_type, 2)
        stored = {at: self._store(build, x, _feature_axis(node, at)) for at, x in enumerate(node.inputs[:count])}
        widened = {at: build.Mul(build.cast(parts[0], _FLOAT), parts[1]) for at, parts in stored.items() if parts}
        inputs = [widened.get(at, x) for at, x in enumerate(node.inputs)]
        return build.node(node.op_type, inputs, attributes, len(node.outputs)) if widened else []

    def _store(self, build: Builder, value: ir.Value | None, axis: int) -> tuple[ir.Value, ir.Value] | None:
        """Quantises a constant weight. Returns its int8 values, and a scale for each index of `axis`."""
        if value is None or (weight := float_constant(value)) is None or not _is_quantisable(weight):
            return None
        if (value, axis) not in self._stored:
            others = tuple(each for each in range(weight.ndim) if each != axis % weight.ndim)
            self._stored[value, axis] = _constants(build, value, weight, np.abs(weight).max(others, keepdims=True))
        return self._stored[value, axis]

    def _linear(self, build: Builder, node: ir.Node, weight: Array, peaks: Mapping[str, Array]) -> ir.Value:
        x, source, *bias = node.inputs
        assert x is not None
        assert source is not None
        weight = weight * np.float32(node.attributes.get_float("alpha", 1.0))
        terms, factors, widens = [], None, weight.shape[1] >= len(weight)
        excess = _excess(peaks.get(str(x.name), np.zeros(0)))
        if excess is not None and widens:
            # Move part of the outliers' magnitude into the weights. That costs only one pass over the input.
            shifted = (excess**_SMOOTHING).astype(np.float32)
            factors, weight = 1 / shifted, weight * shifted[:, None]
        elif excess is not None:
            # The outliers are multiplied in float32, which costs two passes over the smaller output.
            outliers, usual = np.flatnonzero(excess > 1), (excess == 1).astype(np.float32)
            terms.append(build.MatMul(build.Gather(x, outliers, axis=-1), weight[outliers]))
            factors, weight = usual, weight * usual[:, None]
        if build.has_float_inputs:
            # Quantisation turns a NaN into a number. Adding 0 * sum(x) restores it in its row.
            terms.append(build.Mul(along(build, "ReduceSum", x, [-1], keepdims=1), 0))
        if bias and bias[0] is not None:
            beta = node.attributes.get_float("beta", 1.0)
            terms.insert(0, bias[0] if beta == 1 else build.Mul(bias[0], beta))
        levels, scales = _constants(build, source, weight, unsaturating_range(weight))
        if (key := (node.graph, x, widens)) not in self._quantised:  # attention's three projections have one input
            scaled = x if factors is None else build.Mul(x, factors)
            self._quantised[key] = (
                _quantised_rows(build, scaled) if self._by_row else build.node("DynamicQuantizeLinear", [scaled], {}, 3)
            )
        x_int8, x_scale, x_zero = self._quantised[key]
        sums = build.cast(build.MatMulInteger(x_int8, levels, x_zero), _FLOAT)
        if self._by_row:
            result = build.Mul(build.Mul(sums, scales), x_scale)
        else:  # ONNX Runtime fuses this form, which it gets right only for a single scale
            result = build.Mul(sums, build.Mul(x_scale, scales))
        for term in terms:
            result = build.Add(result, term)
        return result


def _quantised_rows(build: Builder, x: ir.Value) -> Sequence[ir.Value]:
    """The results of DynamicQuantizeLinear, but with a scale for each row."""
    peak = along(build, "ReduceMax", build.Abs(x), [-1], keepdims=1)
    scale, zero = build.Max(build.Div(peak, INT8_MAX), np.finfo(np.float32).tiny), build.constant(np.uint8(128))
    return build.QuantizeLinear(build.Div(x, scale), 1.0, zero), scale, zero


def _is_quantisable(weight: Array) -> bool:
    return weight.ndim >= 2 and bool(np.isfinite(weight).all())


def linear_weight(node: ir.Node) -> Array | None:
    """The weight of a linear layer, as [inputs, outputs]."""
    if node.domain or node.op_type not in ("MatMul", "Gemm") or node.attributes.get_int("transA"):
        return None
    weight = float_constant(node.inputs[1])
    if weight is None or weight.ndim != 2 or not _is_quantisable(weight) or float_constant(node.inputs[0]) is not None:
        return None
    return weight.T if node.attributes.get_int("transB") else weight


def _feeds_only_linear_layers(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(linear_weight(user) is not None and not at for user, at in value.uses())


def _feature_axis(node: ir.Node, position: int) -> int:
    if node.op_type in ("MatMul", "Gemm") and position == 1:
        return 0 if node.attributes.get_int("transB") else -1
    return 1 if node.op_type in ("LSTM", "GRU", "RNN") else 0


def _excess(peaks: Array) -> Array | None:
    """Each feature's peak as a multiple of the largest ordinary peak, and at least 1. None if there are no outliers.

    A few features of a transformer are many times larger than the rest, which would then get only a few int8 levels.
    """
    count = min(_MAX_OUTLIERS, len(peaks) // _OUTLIER_SHARE)
    if not count or not np.isfinite(peaks).all() or not (usual := np.sort(peaks)[-1 - count]):
        return None
    return np.maximum(peaks / usual, 1) if peaks.max() > _OUTLIER_RATIO * usual else None


def unsaturating_range(weight: Array) -> Array:
    """The range of each column, widened so that two neighbouring weights add up to at most 128 levels.

    Without VNNI, x86 adds each two neighbouring products in 16 bits, and would otherwise saturate.
    """
    pairs = np.abs(weight[:-1:2] + weight[1::2]).max(0, initial=0)
    return np.asarray(np.maximum(np.abs(weight).max(0), pairs))


def _constants(build: Builder, source: ir.Value, weight: Array, limit: Array) -> tuple[ir.Value, ir.Value]:
    scales = np.maximum(limit / np.float32(INT8_MAX), np.finfo(np.float32).tiny)
    levels = np.rint(weight / scales).astype(np.int8, order="C")
    return build.constant(levels, name=f"{source.name}.int8"), build.constant(scales, name=f"{source.name}.scale")
