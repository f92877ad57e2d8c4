"""Convolutions and pooling: a padded copy of the input, a view of its windows, and a product or a reduction."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from engine.codegen.ir.expressions import as_index
from engine.codegen.ir.indices import ZERO, Index, flatten, unflatten
from engine.codegen.ir.kernels import assemble, contiguous, stored
from engine.codegen.ir.operations import apply, multiply, reduce
from engine.codegen.ir.tensors import LazyTensor, constant, filled, in_buffer, reshape, sliced, squeeze, transpose
from engine.codegen.refusals import NoCppFormError
from engine.codegen.rules.context import CodegenContext, rule
from engine.codegen.rules.layout import padded
from engine.codegen.rules.normalisation import per_channel
from engine.codegen.rules.reductions import mean


@dataclass(frozen=True)
class _Axis:
    """How windows move along one spatial axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    round_up: bool = False

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        room = self.size + self.before + self.after - self.extent
        if room + self.round_up * (self.stride - 1) < 0:
            raise NoCppFormError("has a window larger than its input")
        steps = -(-room // self.stride) if self.round_up else room // self.stride
        return steps + (not self.round_up or steps * self.stride < self.size + self.before)

    @property
    def margins(self) -> tuple[int, int]:
        return self.before, max(0, (self.count - 1) * self.stride + self.extent - self.size - self.before)

    def covered(self, *, with_padding: bool) -> list[int]:
        """The number of elements that each window averages over."""
        low, high = (-self.before, self.size + self.after) if with_padding else (0, self.size)
        starts = range(-self.before, self.count * self.stride - self.before, self.stride)
        return [sum(low <= at < high for at in range(start, start + self.extent, self.dilation)) for start in starts]


def _settings(ctx: CodegenContext, name: str, default: int, each: int = 1) -> list[int]:
    return list(ctx.attribute(name) or [default] * each * (ctx[0].rank - 2))


def _split_padding(ctx: CodegenContext, total: int) -> tuple[int, int]:
    before = total // 2 if ctx.attribute("auto_pad") == "SAME_UPPER" else total - total // 2
    return before, total - before


def _axes(ctx: CodegenContext, kernel: list[int]) -> list[_Axis]:
    x, mode = ctx[0], ctx.attribute("auto_pad", "NOTSET")
    x.require_not_batch(*range(1, x.rank))
    pads, axes = _settings(ctx, "pads", 0, 2), []
    settings = zip(x.shape[2:], kernel, _settings(ctx, "strides", 1), _settings(ctx, "dilations", 1), strict=True)
    for at, (size, width, stride, dilation) in enumerate(settings):
        sides = (0, 0) if mode == "VALID" else (pads[at], pads[at + len(kernel)])
        if mode.startswith("SAME"):
            sides = _split_padding(ctx, max(0, (width - 1) * dilation - (size - 1) % stride))
        axes.append(_Axis(size, width, stride, dilation, *sides, bool(ctx.attribute("ceil_mode"))))
    return axes


def _with_margins(x: LazyTensor, axes: list[_Axis], value: float, order: list[int] | None = None) -> LazyTensor:
    return padded(x, {at: axis.margins for at, axis in enumerate(axes, 2)}, filled((), value, x.dtype), order)


def _channels_last(x: LazyTensor) -> list[int]:
    return [0, *range(2, x.rank), 1]


def _windows(x: LazyTensor, axes: list[_Axis]) -> LazyTensor:
    """A view of the padded `x` as [N, C, *windows, *kernel]."""

    def source(index: Index) -> Index:
        places = zip(axes, index[2 : x.rank], index[x.rank :], strict=True)
        return (*index[:2], *(window * axis.stride + tap * axis.dilation for axis, window, tap in places))

    overlap = any(axis.extent > axis.stride for axis in axes)
    shape = (*x.shape[:2], *(axis.count for axis in axes), *(axis.kernel for axis in axes))
    return (stored(x) if overlap else x).view(shape, source, x.rows)


def _over_windows(op: str, windows: LazyTensor, axes: list[_Axis]) -> LazyTensor:
    taps = range(2 + len(axes), windows.rank)
    return squeeze(reduce(op, windows, taps), taps)


def _convolve(x: LazyTensor, weight: LazyTensor, bias: LazyTensor | None, axes: list[_Axis], groups: int) -> LazyTensor:
    weight.require_not_batch(*range(weight.rank))
    if x.shape[1] != weight.shape[1] * groups:
        raise NoCppFormError("has weights that do not fit its input's channels")
    x = _with_margins(x, axes, 0, _channels_last(x))
    if groups == x.shape[1] == weight.shape[0] > 1:
        # Depthwise: a product would have one column, so the vectors run along the channels instead.
        by_tap = transpose(weight, [*range(1, weight.rank), 0])
        shape = [groups, *[1] * len(axes), *weight.shape[2:]]
        taps = by_tap.view(shape, lambda index: (ZERO, *index[-len(axes) :], index[0]), None)
        result = _over_windows("Add", apply("Mul", _windows(x, axes), taps), axes)
    else:
        result = _as_product(x, weight, axes, groups)
    return apply("Add", result, per_channel(bias, result)) if bias else result


def _as_product(x: LazyTensor, weight: LazyTensor, axes: list[_Axis], groups: int) -> LazyTensor:
    """Implicit im2col: each window is a row of the left matrix, which is read through a table of offsets."""
    images, filters, depth = x.shape[0], weight.shape[0] // groups, weight.shape[1]
    counts, image = [axis.count for axis in axes], [*x.shape[2:], x.shape[1]]
    taps = np.ix_(*(np.arange(axis.kernel) * axis.dilation for axis in axes), np.arange(depth))
    offsets = constant(np.ravel_multi_index(taps, image).ravel())
    flat = in_buffer(contiguous(transpose(x, _channels_last(x))), [images, math.prod(image)])

    def source(index: Index) -> Index:
        number, group, window, tap = index
        corner = [at * axis.stride for at, axis in zip(unflatten(window, counts), axes, strict=True)]
        within = tap if math.prod(weight.shape[2:]) == 1 else as_index(offsets.at((tap,)), math.prod(image))
        return number, flatten([*corner, group * depth], image) + within

    left = flat.view((images, groups, math.prod(counts), offsets.size), source, x.rows)
    right = transpose(reshape(weight, [groups, filters, *weight.shape[1:]]), [0, *range(3, x.rank + 1), 2, 1])
    result = transpose(multiply(left, reshape(right, [groups, offsets.size, filters])), [0, 1, 3, 2])
    return reshape(result, [images, groups * filters, *counts]).with_rows(x.rows)


@rule("Conv")
def conv(ctx: CodegenContext) -> LazyTensor:
    axes = _axes(ctx, list(ctx[1].shape[2:]))
    return _convolve(ctx[0], ctx[1], ctx.optional(2), axes, ctx.attribute("group", 1))


@rule("ConvTranspose")
def conv_transpose(ctx: CodegenContext) -> LazyTensor:
    """Inserts zeros between the input's elements, then convolves with the flipped kernel."""
    x, weight, groups = ctx[0], ctx[1], ctx.attribute("group", 1)
    x.require_not_batch(*range(1, x.rank))
    weight.require_not_batch(*range(weight.rank))
    strides, dilations = _settings(ctx, "strides", 1), _settings(ctx, "dilations", 1)
    pads, extras = _settings(ctx, "pads", 0, 2), _settings(ctx, "output_padding", 0)
    wanted = ctx.attribute("output_shape", ())[2 - x.rank :]
    if not wanted and ctx.attribute("auto_pad", "").startswith("SAME"):
        wanted = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    axes = []
    for at, (size, width) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        spread, reach = (size - 1) * strides[at] + 1, (width - 1) * dilations[at]
        before, after = pads[at], pads[at + len(strides)]
        if wanted:
            surplus = spread + reach + extras[at] - wanted[at]
            may_grow = "output_shape" in ctx.node.attributes
            before, after = _split_padding(ctx, surplus) if surplus > 0 else (0, surplus * may_grow)
        axes.append(_Axis(spread, width, 1, dilations[at], reach - before, reach - after + extras[at]))
    if max(strides) > 1:
        shape = [*x.shape[:2], *(axis.size for axis in axes)]
        places = {at: range(0, shape[at], stride) for at, stride in enumerate(strides, 2)}
        x = assemble(shape, [(filled(shape, 0, x.dtype), {}), (x, places)])
    spatial = range(2, x.rank)
    mirrored = sliced(weight, {at: range(weight.shape[at])[::-1] for at in spatial})
    grouped = reshape(mirrored, [groups, weight.shape[0] // groups, *weight.shape[1:]])
    swapped = transpose(grouped, [0, 2, 1, *(at + 1 for at in spatial)])
    kernel = reshape(swapped, [groups * weight.shape[1], *swapped.shape[2:]])
    return _convolve(x, kernel, ctx.optional(2), axes, groups)


def _pooled_axes(ctx: CodegenContext) -> list[_Axis]:
    return _axes(ctx, list(ctx[0].shape[2:] if ctx.op.startswith("Global") else ctx.attribute("kernel_shape")))


@rule("MaxPool", "GlobalMaxPool")
def max_pool(ctx: CodegenContext) -> LazyTensor:
    x, axes = ctx[0], _pooled_axes(ctx)
    if ctx.is_used(1) or x.dtype.kind != "f":
        raise NoCppFormError("gives indices" if ctx.is_used(1) else f"computes in {x.dtype.name}")
    return _over_windows("Max", _windows(_with_margins(x, axes, -math.inf), axes), axes)


@rule("GlobalAveragePool")
def global_average_pool(ctx: CodegenContext) -> LazyTensor:
    return mean(ctx[0], range(2, ctx[0].rank))


@rule("AveragePool")
def average_pool(ctx: CodegenContext) -> LazyTensor:
    x, axes = ctx[0], _pooled_axes(ctx)
    counts = np.ix_(*(axis.covered(with_padding=ctx.attribute("count_include_pad")) for axis in axes))
    divisor = constant(np.asarray(math.prod(counts), x.dtype))
    return apply("Div", _over_windows("Add", _windows(_with_margins(x, axes, 0), axes), axes), divisor)


@rule("LpPool", "GlobalLpPool")
def lp_pool(ctx: CodegenContext) -> LazyTensor:
    axes, power = _pooled_axes(ctx), ctx.attribute("p", 2)
    powers = _with_margins(apply("Pow", apply("Abs", ctx[0]), power), axes, 0)
    return apply("Pow", _over_windows("Add", _windows(powers, axes), axes), 1 / power)
