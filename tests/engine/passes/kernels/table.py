"""The audit's rows: every operator that a conversion can hold, and every one that has a correction."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from tests.engine.passes.kernels.audit import Constant, Row
from tests.engine.passes.kernels.values import (
    IMAGES,
    each,
    extreme,
    flat,
    long_tail,
    ordinary,
    striped,
    sweep,
    with_empty_windows,
)

FULL = "float32 float64"
FLOATS = f"{FULL} float16 bfloat16"
INTEGERS = "int8 uint8 int16 uint16 int32 uint32 int64 uint64"
NUMBERS = f"{FLOATS} {INTEGERS}"
ALL = f"{NUMBERS} bool"
WIDE = "int32 int64"
MILLION = 10**6


def ints(*numbers):
    return Constant(np.array(numbers, np.int64))


def number(value):
    return lambda dtype: Constant(np.array(value, dtype))


def filled(value, *shape):
    return lambda dtype: Constant(np.full(shape, value, dtype))


def weights(*shape):
    return lambda dtype: Constant(ordinary(dtype, shape, len(shape) + sum(shape)))


def _gelu(x):
    return x * torch.erfc(-x / math.sqrt(2)) / 2


_FUNCTIONS = {
    "Exp": torch.exp, "Log": torch.log, "Sqrt": torch.sqrt, "Reciprocal": torch.reciprocal, "Erf": torch.erf,
    "Tan": torch.tan, "Asin": torch.asin, "Acos": torch.acos, "Atan": torch.atan, "Sinh": np.sinh, "Cosh": np.cosh,
    "Tanh": torch.tanh, "Asinh": torch.asinh, "Acosh": torch.acosh, "Atanh": torch.atanh, "Relu": torch.relu,
    "Softplus": lambda x: F.softplus(x, threshold=50), "Floor": torch.floor, "Ceil": torch.ceil, "Round": torch.round,
}  # fmt: skip

FUNCTIONS = [
    *(Row(op, sweep(), FLOATS, exact=exact) for op, exact in _FUNCTIONS.items()),
    Row("Sin", sweep(), FLOATS, "float64", torch.sin),
    Row("Cos", sweep(), FLOATS, "float64", torch.cos),
    Row("Sigmoid", sweep(), FLOATS, FULL, torch.sigmoid),
    Row("Swish", sweep(low=-88), FULL, FULL, F.silu, opset=24),
    Row("com.microsoft::QuickGelu", sweep(low=-44), "float32", "float32", lambda x: x * (2 * x).sigmoid(), {"alpha": 2.0}),
    Row("Elu", sweep(), FULL, "float32", F.elu),
    Row("Selu", sweep(), FULL, "float32", lambda x: F.elu(x, 2) * 0.5, {"alpha": 2.0, "gamma": 0.5}),
    Row("Celu", sweep(), FULL, "float32", lambda x: F.celu(x, 2), {"alpha": 2.0}),
    Row("Mish", sweep(low=-87), FLOATS, exact=F.mish),
    # In its negative tail, GELU's own formula cancels, in PyTorch too.
    Row("Gelu", sweep(high=1e30), FLOATS, exact=_gelu, scale=0.1),
    Row("Gelu", sweep(-1e30, 1e30), "float32", exact=lambda x: F.gelu(x, approximate="tanh"), attributes={"approximate": "tanh"}, scale=0.1, note="tanh"),
    Row("LeakyRelu", sweep(), FLOATS, exact=lambda x: F.leaky_relu(x, 0.5), attributes={"alpha": 0.5}),
    Row("HardSigmoid", sweep(), FLOATS, exact=lambda x: (x / 4 + 0.5).clamp(0, 1), attributes={"alpha": 0.25}, scale=0.1),
    Row("HardSwish", sweep(high=1e30), FLOATS, exact=F.hardswish, scale=0.1),
]  # fmt: skip


def _with_divisors(dtype):
    for x, y in each(count=2)(dtype):
        yield x, np.where((y == 0) | (y == -1), np.ones_like(y), y)


def _powers(dtype):
    yield np.array([3, -3, 7, 1, -1, 2, 1999], dtype), np.array([39, 37, 22, 100, 101, 62, 0], dtype)


def _floats_past_int32(dtype):
    yield (np.array([3e9, -3e9, 2.0**62, -1.9, 1.9], dtype),)


def _chosen(dtype):
    return [(extreme(np.dtype(bool), x.shape), x, y) for x, y in each(count=2)(dtype)]


ELEMENT_WISE = [
    *(Row(op, each(), NUMBERS) for op in ("Abs", "Neg", "IsNaN", "IsInf", "BitwiseNot")),
    *(Row(op, each(count=2), ALL) for op in ("Add", "Sub", "Mul", "Sum", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")),
    *(Row(op, each(count=2), ALL) for op in ("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    *(Row(op, each(count=2), NUMBERS, "int64") for op in ("Max", "Min")),
    *(Row(op, each(number(7)), NUMBERS, "int64", note="scalar") for op in ("Max", "Min")),
    Row("Not", each(), "bool"),
    Row("Sign", each(), NUMBERS, "int64 float16 bfloat16"),
    Row("Clip", each(number(3), number(100)), NUMBERS, "int64"),
    Row("Clip", each(number(0)), NUMBERS, f"int64 {FULL}", note="one limit"),
    Row("Relu", each(), INTEGERS),
    Row("PRelu", each(number(3)), NUMBERS),
    Row("Where", _chosen, ALL),
    Row("Div", _with_divisors, NUMBERS),
    Row("Mod", _with_divisors, INTEGERS),
    Row("Mod", _with_divisors, NUMBERS, attributes={"fmod": 1}, note="fmod"),
    Row("BitShift", each(number(5)), INTEGERS, attributes={"direction": "RIGHT"}),
    Row("Pow", each(count=2), FLOATS, exact=torch.pow),
    Row("Pow", each(number(5)), WIDE, WIDE, torch.pow, note="constant"),
    Row("Pow", each(Constant(np.uint64(3))), FULL, exact=lambda x, _: x**3, note="unsigned exponent"),
    Row("Pow", _powers, "int64", "int64", torch.pow),
    Row("Cast", each(), NUMBERS, attributes={"to": 11}),
    Row("Cast", each(), INTEGERS, attributes={"to": 6}, note="to int32"),
    Row("Cast", _floats_past_int32, FULL, attributes={"to": 7}, note="to int64"),
    Row("CastLike", each(count=2), FULL),
    Row("QuantizeLinear", each(number(0.01), values=ordinary), "float32", exact=lambda x, step: (x.float() / step.float()).round().clamp(0, 255)),
]  # fmt: skip


def _exact_mean(x, axes):
    rows = np.moveaxis(x.numpy().astype(object), int(axes), -1)
    totals = np.array(rows.sum(-1), object)
    return np.array(np.sign(totals) * (abs(totals) // rows.shape[-1]), np.int64)


def _ranked(dtype):
    return [(x, ints(1)) for (x,) in each()(dtype)]


def _dropping(axis, **more):
    return {"attributes": {"keepdims": 0, **more}, "note": f"axis {axis}"}


def _in_torch(function, axis):
    """PyTorch has NaN beat every number, but no unsigned integers wider than a byte."""

    def exact(x, *_):
        return function(x, axis) if x.is_floating_point() else getattr(np, function.__name__)(x.numpy(), axis)

    return exact


REDUCTIONS = [
    row
    for axis in (0, 1)
    for row in (
        Row("ReduceMax", each(ints(axis)), NUMBERS, f"{'int64' * axis} {FULL}", _in_torch(torch.amax, axis), **_dropping(axis)),
        Row("ReduceMin", each(ints(axis)), NUMBERS, f"{'int64' * axis} {FULL}", _in_torch(torch.amin, axis), **_dropping(axis)),
        *(Row(op, each(), NUMBERS, FULL, _in_torch(exact, axis), {"keepdims": 0, "axis": axis}, note=f"axis {axis}") for op, exact in (("ArgMax", torch.argmax), ("ArgMin", torch.argmin))),
        *(Row(op, each(ints(axis)), f"{WIDE} uint32 uint64", WIDE, **_dropping(axis)) for op in ("ReduceSum", "ReduceProd", "ReduceSumSquare")),
        Row("ReduceL1", each(ints(axis)), WIDE, WIDE, **_dropping(axis)),
        Row("ReduceMean", each(ints(axis)), WIDE, "int64", _exact_mean, **_dropping(axis)),
        *(Row(op, each(ints(axis)), FULL, scale=10, **_dropping(axis)) for op in ("ReduceSum", "ReduceMean", "ReduceProd", "ReduceL1", "ReduceL2")),
        Row("CumSum", each(Constant(np.int64(axis))), f"{INTEGERS} {FULL}", scale=10, note=f"axis {axis}"),
        Row("Softmax", each(), FLOATS, exact=lambda x, axis=axis: x.softmax(axis), attributes={"axis": axis}, note=f"axis {axis}"),
        Row("LogSoftmax", each(), FLOATS, "float64", lambda x, axis=axis: x.log_softmax(axis), {"axis": axis}, scale=1, note=f"axis {axis}"),
    )
] + [
    Row("TopK", _ranked, NUMBERS, exact=lambda x, _: (_in_torch(torch.amax, 1)(x)[:, None], _in_torch(torch.argmax, 1)(x)[:, None]), outputs=2),
    Row("Unique", each(), "int64 uint64", exact=lambda x: np.unique(x.numpy())),
    Row("ReduceMean", flat((0, 2), rest=[ints(0)]), FLOATS, FULL, note="empty"),
    *(Row(op, flat((0, 2), rest=[ints(0)]), f"int64 {FULL}", note="empty") for op in ("ReduceMax", "ReduceMin", "ReduceSum", "ReduceProd")),
]  # fmt: skip

_LONG, _IMAGE = ((MILLION, 2), (3, 5)), ((1, 2, 512, 512), (2, 2, 3, 9))
_ROWS = ((2, MILLION), (3, 5))
_AFFINE = [filled(2, 2), filled(1, 2)]


def _whole_plane(function):
    return lambda x: function(x.flatten(2))[..., None, None]


LONG_SUMS = [
    Row(*given, **named, note="long")
    for *given, named in (
        *((op, flat(*_LONG, rest=[ints(0)]), FULL, "float32", {}) for op in ("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum")),
        ("ReduceMean", flat(*_LONG, rest=[ints(0)], value=0.7), "float16 bfloat16", {}),
        ("ReduceSum", flat(*_ROWS), "float32", "float32", {}),
        ("ReduceLogSumExp", flat(*_LONG, rest=[ints(0)]), FULL, {}),
        ("CumSum", flat(*_LONG, rest=[Constant(np.int64(0))]), "float32", "float32", {}),
        ("Range", lambda dtype: [tuple(np.array(x, dtype) for x in (1, 100_000.05, 0.1))], "float32", "float32", lambda a, _, step: a + step * torch.arange(999_991).double(), {}),
        ("Einsum", flat(*_LONG), "float32", "float32", {"attributes": {"equation": "ij->j"}}),
        ("MatMul", lambda dtype: [(np.full(MILLION, 0.1, dtype), np.ones((MILLION, 2), dtype))], "float32", "float32", {}),
        ("Gemm", lambda dtype: [(Constant(np.full((1, MILLION), 0.1, dtype)), np.ones((MILLION, 2), dtype))], "float32", "float32", {}),
        ("Softmax", striped(*_ROWS), "float32", "float32", {}),
        ("LogSoftmax", lambda dtype: [*striped(*_ROWS, low=-3)(dtype), (long_tail(dtype, MILLION),)], "float32", "float32", {}),
        ("GlobalAveragePool", flat(*_IMAGE), FULL, "float32", {}),
        ("GlobalAveragePool", flat((1, 2, MILLION)), "float32", "float32", {}),
        ("GlobalLpPool", flat(*_IMAGE), FULL, "float32", _whole_plane(lambda x: x.norm(dim=2)), {}),
        ("AveragePool", flat(_IMAGE[0]), "float32", "float32", _whole_plane(lambda x: x.mean(2)), {"attributes": {"kernel_shape": [512, 512]}}),
        ("LpPool", flat(_IMAGE[0]), "float32", "float32", _whole_plane(lambda x: x.norm(dim=2)), {"attributes": {"kernel_shape": [512, 512]}}),
        ("LpNormalization", flat(*_ROWS), "float32", "float32", {}),
        ("InstanceNormalization", striped(*_IMAGE, rest=_AFFINE), FULL, "float32", {"scale": 1}),
        ("GroupNormalization", striped(*_IMAGE, rest=_AFFINE), FULL, "float32", lambda x, *affine: F.group_norm(x, 1, *affine, 2**-16), {"attributes": {"num_groups": 1, "epsilon": 2**-16}, "scale": 1}),
        ("MeanVarianceNormalization", lambda dtype: list(striped(*_IMAGE)(dtype))[1::2], "float32", "float32", {"scale": 1}),
        ("LayerNormalization", striped((1, MILLION), rest=[filled(1, MILLION)]), "float32", "float32", {"scale": 1}),
        ("RMSNormalization", striped((1, MILLION), rest=[filled(1, MILLION)]), "float32", "float32", lambda x, _: F.rms_norm(x, x.shape[1:], eps=1e-5), {"opset": 23}),
    )
]  # fmt: skip


def _with_positions(x):
    """ONNX counts positions through the whole tensor. A window without a number has none to compare."""
    largest, places = F.max_pool2d(x, 2, return_indices=True)
    return largest, places + torch.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], 1, 1) * x[0, 0].numel()


def _one_nan(dtype):
    for (x,) in each(
        shapes=IMAGES,
        values=lambda dtype, shape, seed: (
            np.random.default_rng(seed).permutation(math.prod(shape)).reshape(shape).astype(dtype)
        ),
    )(dtype):
        x[0, 0, 1, 1] = np.nan
        yield (x,)


def _images(*rest, values=ordinary):
    return each(*rest, shapes=[(1, 4, 3, 3), (2, 4, 5, 9)], values=values)


def _timestamps(dtype, shape, seed):
    return (ordinary(np.dtype(np.float64), shape, seed) * 10 + 1.7e9).astype(dtype)


def _regions(dtype):
    """Whole pixels, the first in the second image."""
    yield ordinary(dtype, (2, 3, 4, 6)), np.array([[1, 0, 0, 6, 4]], dtype)


def _resize(mode, transform, exact=None):
    attrs = {"mode": mode, "coordinate_transformation_mode": transform}
    return Row(
        "Resize", _images(None, _SCALES, values=_timestamps), "float64", "", exact, attrs, note=f"{mode} {transform}"
    )


_WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2]}
_PADDED = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [1, 2]}
_SCALES = Constant(np.float32([1, 1, 2, 1.5]))

LAYERS = [
    Row("MaxPool", with_empty_windows, f"{FULL} float16", f"{FULL} float16", lambda x: F.max_pool2d(x, 2), _WINDOW),
    Row("MaxPool", with_empty_windows, FULL, FULL, lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}, note="padded"),
    Row("MaxPool", with_empty_windows, "float32", "float32", lambda x: F.max_pool2d(x, 2, 2, 0, 2), _WINDOW | {"dilations": [2, 2]}, note="dilated"),
    Row("MaxPool", _one_nan, FULL, FULL, _with_positions, _WINDOW, outputs=2, note="positions"),
    Row("GlobalMaxPool", with_empty_windows, FULL, "float32", _whole_plane(lambda x: x.amax(2))),
    Row("AveragePool", each(shapes=IMAGES), FULL, exact=lambda x: F.avg_pool2d(x, 2), attributes=_WINDOW, scale=1),
    Row("AveragePool", _images(), FULL, attributes=_PADDED, scale=1, note="padded"),
    Row("LpPool", _images(), FULL, exact=lambda x: F.lp_pool2d(x, 2, 2), attributes=_WINDOW),
    Row("LRN", _images(values=extreme), FULL, "float32", lambda x: F.local_response_norm(x, 3, 0.75), {"size": 3, "alpha": 0.75}),
    Row("Conv", _images(weights(6, 2, 3, 2), weights(6), values=extreme), FULL, attributes=_PADDED | {"group": 2}, scale=10, exact=lambda x, w, b: F.conv2d(F.pad(x, (0, 1, 1, 1)), w, b, (1, 2), groups=2)),
    Row("ConvTranspose", _images(weights(4, 3, 3, 2), weights(6)), FULL, attributes={"strides": [2, 3], "pads": [1, 0, 1, 0], "output_padding": [1, 0], "group": 2}, scale=10, exact=lambda x, w, b: F.conv_transpose2d(x, w, b, (2, 3), (1, 0), (1, 0), 2)),
    Row("ConvInteger", _images(lambda dtype: Constant(extreme(dtype, (2, 4, 3, 3))), values=extreme), "uint8"),
    Row("MatMulInteger", each(lambda dtype: Constant(extreme(dtype, (64, 3))), shapes=[(1, 64), (5, 64)]), "uint8"),
    *(Row(op, each(weights(9, 4), shapes=[(1, 9), (20, 9)]), f"{FULL} {WIDE}", scale=10, exact=torch.matmul) for op in ("MatMul", "Gemm")),
    Row("Einsum", each(), WIDE, WIDE, attributes={"equation": "ij->i"}),
    Row("BatchNormalization", _images(*[filled(0.5, 4)] * 4, values=extreme), "float32", scale=1),
    Row("LayerNormalization", each(filled(2, 9), shapes=[(1, 9), (20, 9)]), "float32", scale=1),
    Row("DFT", lambda dtype: [(ordinary(dtype, (1, 4000, 1)),)], FULL, "float32", scale=100),
    Row("GridSample", lambda dtype: [(ordinary(dtype, (2, 3, 4, 5)), ordinary(dtype, (2, 3, 3, 2)))], FULL, scale=1, exact=lambda *given: F.grid_sample(*given, align_corners=False)),
    Row("RoiAlign", lambda dtype: [(x, rois[:, 1:], ints(1)) for x, rois in _regions(dtype)], FULL, scale=1, exact=lambda x, *_: F.avg_pool2d(x[1:], 2), attributes={"output_height": 2, "output_width": 3}),
    Row("MaxRoiPool", lambda dtype: [(x, rois - np.array([0, 0, 0, 1, 1], dtype)) for x, rois in _regions(dtype)], "float32", exact=lambda x, _: F.max_pool2d(x[1:], 2), attributes={"pooled_shape": [2, 3]}),
    Row("NonMaxSuppression", lambda dtype: [(np.array([[[0, 0, 1, 4], [0, 0, 1, 2], [0, 0, 1, 3], [0, 0, 0, 0]]], dtype), np.array([[[0, -1, -2, -3]]], dtype), ints(4), Constant(np.float32([0.5])))], "float32", exact=lambda *_: np.array([[0, 0, 0], [0, 0, 1], [0, 0, 3]])),
    *(_resize(mode, transform) for mode in ("nearest", "linear") for transform in ("half_pixel", "half_pixel_symmetric", "asymmetric", "pytorch_half_pixel")),
    *(_resize(mode, "align_corners", lambda x, *_, name=name: F.interpolate(x, scale_factor=(2, 1.5), mode=name, align_corners=True)) for mode, name in (("linear", "bilinear"), ("cubic", "bicubic"))),
    _resize("cubic", "half_pixel", lambda x, *_: F.interpolate(x, scale_factor=(2, 1.5), mode="bicubic")),
    Row("Resize", each(None, None, ints(1, 2, 7, 2), shapes=[(1, 2, 3, 5)], values=_timestamps), "float64", attributes={"mode": "linear"}, note="sizes"),
    Row("Resize", _images(None, Constant(np.float32([1, 1, 2, 3])), values=extreme), "int64 float32", exact=lambda x, *_: x.repeat_interleave(2, 2).repeat_interleave(3, 3)),
]  # fmt: skip


def _recurrent(op, layer, order, **attributes):
    """Row 0 has a NaN at the second step, and row 1 a single infinity."""
    torch.manual_seed(0)
    module = layer(3, 5, bidirectional=True).double().requires_grad_(False)
    for parameter in module.parameters():
        parameter.copy_(parameter.float())

    def stacked(*names):
        def gates(name):
            return torch.cat([getattr(module, name).chunk(len(order))[gate] for gate in order])

        both = torch.stack([torch.cat([gates(f"{name}_l0{way}") for name in names]) for way in ("", "_reverse")])
        return Constant(both.float().numpy())

    def draw(dtype):
        x = ordinary(dtype, (4, 3, 3))
        x[1, 0, 0], x[2, 1, 1] = np.nan, 5 if op == "RNN" else np.inf
        for lengths in ([4, 4, 4], [3, 2, 4], [1, 4, 2]):
            yield x, stacked("weight_ih"), stacked("weight_hh"), stacked("bias_ih", "bias_hh"), np.int32(lengths)

    def exact(x, *rest):
        steps, last = module(torch.nn.utils.rnn.pack_padded_sequence(x, rest[-1], enforce_sorted=False))
        steps = torch.nn.utils.rnn.pad_packed_sequence(steps)[0]
        return steps.unflatten(2, (2, 5)).transpose(1, 2), last[0] if op == "LSTM" else last

    attrs = {"hidden_size": 5, "direction": "bidirectional", **attributes}
    return Row(op, draw, "float32", "float32", exact, attrs, scale=1, outputs=2)


RECURRENT = [
    _recurrent("LSTM", torch.nn.LSTM, [0, 3, 1, 2]),
    _recurrent("GRU", torch.nn.GRU, [1, 0, 2], linear_before_reset=1),
    _recurrent(
        "RNN", lambda *sizes, **attrs: torch.nn.RNN(*sizes, nonlinearity="relu", **attrs), [0], activations=["Relu"] * 2
    ),
]


def _scattered(dtype):
    return [(x, np.zeros(x.shape, np.int64), y) for x, y in each(count=2)(dtype)]


def _scatter(reduction, function, faulty=""):
    def exact(x, _, updates):
        result = x.numpy().copy()
        result[0] = function(result[0], function.reduce(updates.numpy(), 0, result.dtype))
        return result

    return Row(
        "ScatterElements",
        _scattered,
        f"{FULL} {WIDE} uint8",
        faulty,
        exact,
        {"reduction": reduction},
        scale=10,
        note=reduction,
    )


MOVES = [
    *(Row(op, each(), ALL) for op in ("Identity", "Transpose", "Shape", "Size", "NonZero", "Trilu")),
    *(Row(op, each(*rest), ALL) for op, *rest in (
        ("Reshape", ints(-1)), ("Unsqueeze", ints(0)), ("Expand", ints(2, 1, 1)), ("Tile", ints(2, 1)), ("Gather", ints(0, -1)),
        ("Slice", ints(-1), ints(-99), ints(1), ints(-2)), ("Pad", ints(0, 1, 2, 0), number(1)), ("Compress", Constant([True])),
    )),
    Row("Squeeze", each(ints(0), shapes=[(1, 9)]), ALL),
    Row("Concat", each(count=2), ALL, attributes={"axis": 1}),
    Row("Split", each(shapes=[(4, 9)]), ALL, attributes={"num_outputs": 2}, outputs=2),
    Row("GatherElements", lambda dtype: [inputs[:2] for inputs in _scattered(dtype)], ALL, exact=lambda x, _: np.broadcast_to(x.numpy()[0], x.shape)),
    Row("ConstantOfShape", lambda dtype: [(np.array([2, 0, 3], dtype),)], "int64"),
    Row("Range", lambda dtype: [tuple(np.array(x, dtype) for x in (2**60 + 1, 2**60 + 9, 3))], "int64", exact=lambda *limits: np.array(range(*limits))),
    Row("DepthToSpace", _images(values=extreme), "int64 float64", attributes={"blocksize": 2}),
    Row("OneHot", lambda dtype: [(np.array([0, 2, -1], dtype), Constant(3), Constant([0.1, 1 + 1e-10]))], "int64 float64"),
    Row("Hardmax", each(values=_timestamps), "float64"),
    Row("Mean", each(count=2, values=_timestamps), "float64"),
    _scatter("add", np.add), _scatter("mul", np.multiply), _scatter("max", np.maximum, FULL), _scatter("min", np.minimum, FULL),
    Row("ScatterND", lambda dtype: [(np.zeros(2, dtype), np.array([[0], [0], [1]]), np.array([np.nan, 1, 2], dtype))], "float32", "float32", lambda *_: np.array([np.nan, 2]), {"reduction": "max"}),
]  # fmt: skip


def _logistic(op, signs, **attributes):
    """Each score is the one feature, with one of these signs. A tree has a leaf for each of the three inputs."""
    x = np.float32([[-30], [-14], [20]])

    def exact(x):
        scores = (x * torch.tensor(signs)).sigmoid()
        return (scores.argmax(1), scores) if op.endswith("Classifier") else scores

    attrs = {"post_transform": "LOGISTIC", **attributes}
    return Row(
        f"ai.onnx.ml::{op}", lambda _: [(x,)], "float32", "float32", exact, attrs, outputs=1 + op.endswith("Classifier")
    )


def _tree(kind, signs):
    leaves = [
        (node, at, sign * value) for node, value in ((1, -30.0), (3, -14.0), (4, 20.0)) for at, sign in enumerate(signs)
    ]
    return {
        "nodes_treeids": [0] * 5, "nodes_nodeids": list(range(5)), "nodes_featureids": [0] * 5, "nodes_values": [-20.0, 0, 0, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "BRANCH_LEQ", "LEAF", "LEAF"], "nodes_truenodeids": [1, 0, 3, 0, 0], "nodes_falsenodeids": [2, 0, 4, 0, 0],
        f"{kind}_treeids": [0] * len(leaves), **dict(zip((f"{kind}_nodeids", f"{kind}_ids", f"{kind}_weights"), zip(*leaves, strict=True), strict=True)),
    }  # fmt: skip


CLASSICAL = [
    _logistic("LinearClassifier", [-1, 1], coefficients=[1.0], intercepts=[0.0], classlabels_ints=[0, 1]),
    _logistic("LinearClassifier", [-1, 1], coefficients=[-1.0, 1.0], intercepts=[0.0, 0.0], classlabels_ints=[0, 1]),
    _logistic("LinearRegressor", [-1, 1], coefficients=[-1.0, 1.0], intercepts=[0.0, 0.0], targets=2),
    _logistic("TreeEnsembleClassifier", [-1, 1], **_tree("class", [1]), classlabels_int64s=[0, 1], base_values=[0.0]),
    _logistic("TreeEnsembleClassifier", [-1, 1, 0.5], **_tree("class", [-1, 1, 0.5]), classlabels_int64s=[0, 1, 2]),
    _logistic("TreeEnsembleRegressor", [-1, 1], **_tree("target", [-1, 1]), n_targets=2),
]

ROWS = [*CLASSICAL, *FUNCTIONS, *ELEMENT_WISE, *REDUCTIONS, *LONG_SUMS, *LAYERS, *RECURRENT, *MOVES]
CASES = {f"{number}-{row.label(dtype)}": (row, dtype) for number, row in enumerate(ROWS) for dtype in row.allowed()}
