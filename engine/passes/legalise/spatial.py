"""Expansions of convolution, pooling and resizing for float64 and int64, which their kernels do not take."""

from __future__ import annotations

import itertools
import math
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from engine.graph import series
from engine.graph.builder import Builder
from engine.passes.nodes import constant_array

Value = ir.Value
_T = ir.DataType


def conv(b: Builder, x: Value, weight: Value, bias: Value | None = None, **attrs: Any) -> Value | None:
    """im2col: one shifted slice of the input for each kernel position, then a matrix product for each group."""
    kernel: Any = attrs.get("kernel_shape") or (weight.shape and list(weight.shape)[2:])
    if not kernel or not all(isinstance(n, int) for n in kernel) or attrs.get("auto_pad", "NOTSET").startswith("SAME"):
        return None
    if b.opset < 15:
        return None
    rank, groups = len(kernel), attrs.get("group", 1)
    pads, dilations = list(attrs.get("pads", [0] * 2 * rank)), attrs.get("dilations", [1] * rank)
    padded = b.Pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]])
    patches = []
    for offsets in itertools.product(*map(range, kernel)):
        starts = [offset * dilation for offset, dilation in zip(offsets, dilations, strict=True)]
        ends = [start - (size - 1) * d or 2**63 - 1 for start, size, d in zip(starts, kernel, dilations, strict=True)]
        patches.append(b.Slice(padded, starts, ends, list(range(2, rank + 2)), list(attrs.get("strides", [1] * rank))))
    batch, plane = b.Shape(x, end=1), b.Shape(patches[0], start=2)
    depth = b.Mul(b.Shape(weight, start=1, end=2), math.prod(kernel))
    columns = b.Concat(*(b.Unsqueeze(patch, [2]) for patch in patches), axis=2)
    columns = b.Reshape(columns, b.Concat(batch, [groups], depth, b.ReduceProd(plane), axis=0))
    product = b.MatMul(b.Reshape(weight, b.Concat([groups, -1], depth, axis=0)), columns)
    result = b.Reshape(product, b.Concat(batch, b.Shape(weight, end=1), plane, axis=0))
    return result if bias is None else b.Add(result, b.Reshape(bias, [-1] + [1] * rank))


def conv_transpose(b: Builder, x: Value, weight: Value, bias: Value | None = None, **attrs: Any) -> Value | None:
    """Inserts zeros between the input's elements, then convolves with the flipped kernel."""
    sizes: Any = list(weight.shape or [None])
    is_explicit = "output_shape" not in attrs and not attrs.get("auto_pad", "").startswith("SAME")
    if not all(isinstance(size, int) for size in sizes) or not is_explicit or b.opset < 15:
        return None
    inputs, outputs, *kernel = sizes
    rank, groups = len(kernel), attrs.get("group", 1)
    strides, dilations = attrs.get("strides", [1] * rank), attrs.get("dilations", [1] * rank)
    pads, extras = attrs.get("pads", [0] * 2 * rank), attrs.get("output_padding", [0] * rank)
    zeros_after = [0, 0, *(count for stride in strides for count in (0, stride - 1))]
    spread = b.Pad(b.Unsqueeze(x, list(range(3, 2 * rank + 2, 2))), [0] * len(zeros_after) + zeros_after)
    spread = b.Reshape(spread, b.Mul(b.Shape(x), [1, 1, *strides]), allowzero=1)
    reach = [dilation * (size - 1) for dilation, size in zip(dilations, kernel, strict=True)]
    before = [reach[at] - pads[at] for at in range(rank)]
    after = [reach[at] - pads[rank + at] + extras[at] - strides[at] + 1 for at in range(rank)]
    grouped = b.Reshape(weight, [groups, inputs // groups, outputs, -1])
    mirrored = b.Slice(b.Transpose(grouped, perm=[0, 2, 1, 3]), [-1], [-(2**63)], [3], [-1])
    flipped = b.Reshape(mirrored, [groups * outputs, inputs // groups, *kernel])
    framed = b.Pad(spread, [0, 0, *before, 0, 0, *after])
    return conv(b, framed, flipped, bias, kernel_shape=kernel, dilations=dilations, group=groups)


def _window_sums(b: Builder, x: Value, attrs: dict[str, Any]) -> Value | None:
    if attrs.get("ceil_mode") or b.opset < 15:
        return None
    kernel = list(attrs["kernel_shape"])
    planes = b.Reshape(x, b.Concat([-1, 1], b.Shape(x, start=2), axis=0))
    if (sums := conv(b, planes, b.constant(np.ones([1, 1, *kernel]), x.dtype), **attrs)) is None:
        return None
    return b.Reshape(sums, b.Concat(b.Shape(x, end=2), b.Shape(sums, start=2), axis=0))


def average_pool(b: Builder, x: Value, **attrs: Any) -> Value | None:
    if (sums := _window_sums(b, x, attrs)) is None:
        return None
    if attrs.get("count_include_pad"):
        return b.Div(sums, math.prod(attrs["kernel_shape"]))
    ones = b.Expand(b.constant(1, x.dtype), b.Concat([1, 1], b.Shape(x, start=2), axis=0))
    return b.Div(sums, _window_sums(b, ones, attrs))


def lp_pool(b: Builder, x: Value, p: int = 2, **attrs: Any) -> Value | None:
    sums = _window_sums(b, b.Pow(b.Abs(x), float(p)), attrs)
    return sums and b.Pow(sums, b.constant(1 / p, x.dtype))


def via_gather(op_type: str, b: Builder, x: Value, *rest: Value | None, **attrs: Any) -> Value:
    """Expands an operator that only moves elements: applies it to their flat indices, then gathers at the result."""
    positions = b.Reshape(b.Range(0, b.Size(x), 1), b.Shape(x))
    moved = b.single(op_type, b.cast(positions, _T.INT32 if op_type == "Resize" else _T.DOUBLE), *rest, **attrs)
    return b.Gather(b.Reshape(x, [-1]), b.cast(moved, _T.INT64))


def resize(
    b: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    **attrs: Any,
) -> Value | None:
    """Interpolates one axis at a time, as https://onnx.ai/onnx/operators/onnx__Resize.html defines it."""
    transform = attrs.get("coordinate_transformation_mode", "half_pixel")
    if transform.startswith("tf_"):
        return None
    if attrs.get("mode", "nearest") == "nearest":
        return via_gather("Resize", b, x, roi, scales, sizes, **attrs)
    is_plain = not attrs.get("antialias") and attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not is_plain or x.shape is None or x.dtype != _T.DOUBLE:
        return None
    factors, rank = None if sizes else constant_array(scales), len(x.shape)
    for position, axis in enumerate(attrs.get("axes", range(rank))):
        if factors is not None and factors[position] == 1:
            continue
        length = b.cast(b.Gather(b.Shape(x), axis), _T.DOUBLE)
        given = b.cast(b.Gather(sizes or scales, position), _T.DOUBLE)
        # The output size is computed in float32, as the kernel and shape inference compute it.
        count = given if sizes else b.Floor(b.cast(b.cast(b.Mul(length, given), _T.FLOAT), _T.DOUBLE))
        source = _source(b, transform, length, count, b.Div(count, length) if sizes else given)
        x = _interpolated(b, x, axis % rank, rank, source, length, attrs)
    return b.Identity(x)


def _source(b: Builder, transform: str, length: Value, count: Value, scale: Value) -> Value:
    """The coordinate in the input of each element of the output, along one axis."""
    steps = b.Range(0, count, 1)
    if transform == "asymmetric":
        return b.Div(steps, scale)
    if transform == "align_corners":
        return b.Div(b.Mul(steps, b.Sub(length, 1)), b.Max(b.Sub(count, 1), 1))
    centres = b.Sub(b.Div(b.Add(steps, 0.5), scale), 0.5)
    if transform == "half_pixel_symmetric":
        return b.Add(centres, b.Mul(b.Sub(length, b.Div(count, scale)), 0.5))
    return b.Where(b.Greater(count, 1), centres, 0) if transform == "pytorch_half_pixel" else centres


def _interpolated(
    b: Builder, x: Value, axis: int, rank: int, source: Value, length: Value, attrs: dict[str, Any]
) -> Value:
    def spread(vector: Value) -> Value:
        return b.Reshape(vector, [-1] + [1] * (rank - axis - 1))

    floor, last = b.Floor(source), b.Sub(length, 1)
    taps, weights = {}, []
    for offset in (0, 1) if attrs["mode"] == "linear" else (-1, 0, 1, 2):
        place = b.Add(floor, offset)
        inside = b.Max(b.Min(place, last), 0)
        weight = _weight(b, b.Abs(b.Sub(source, place)), attrs, is_near=offset in (0, 1))
        weights.append(b.Where(b.Equal(place, inside), weight, 0) if attrs.get("exclude_outside") else weight)
        taps[offset] = b.Gather(x, b.cast(inside, _T.INT64), axis=axis)
    total = reduce(b.Add, weights)
    terms = (b.Mul(tap, spread(b.Div(weight, total))) for tap, weight in zip(taps.values(), weights, strict=True))
    # An axis that keeps its size must not take a neighbour's NaN with weight 0.
    return b.Where(spread(b.Equal(source, floor)), taps[0], reduce(b.Add, terms))


def _weight(b: Builder, distance: Value, attrs: dict[str, Any], *, is_near: bool) -> Value:
    if attrs["mode"] == "linear":
        return b.Sub(1, distance)
    a = attrs.get("cubic_coeff_a", -0.75)
    return series.polynomial(b, distance, [1, 0, -(a + 3), a + 2] if is_near else [-4 * a, 8 * a, -5 * a, a])
