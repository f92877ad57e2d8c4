"""RReLU, PRelu, reflection padding, max and min, erf and log_sigmoid, against PyTorch over HTTP."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.models import from_source, one_node, scripted, traced
from tests.support.parity import op_types, refusal, served, warning_codes
from tests.support.service import npz, succeeded

both_forms = pytest.mark.parametrize("form", ["traced", "scripted"])
in_place_or_not = pytest.mark.parametrize("in_place", [False, True])


def module_file(form, module, *example):
    return traced(module, *example) if form == "traced" else scripted(module)


def expression_file(form, expression, *example):
    names = ["x", "y"][: len(example)]
    if form == "scripted":
        return from_source(f"return {expression}", ", ".join(names))
    return traced(lambda *args: eval(expression, {"torch": torch}, dict(zip(names, args, strict=True))), *example)


@both_forms
@in_place_or_not
@pytest.mark.parametrize("bounds", [(), (0.1, 0.9)])
def test_rrelu_in_eval_mode_takes_the_middle_slope(service, form, in_place, bounds):
    x = torch.randn(1, 4)
    model = served(service, module_file(form, nn.RReLU(*bounds, inplace=in_place).eval(), x), x, torch.randn(5, 4))
    assert service.outputs(model, [-np.ones((1, 4), np.float32)])[0] == pytest.approx(
        -sum(bounds or (1 / 8, 1 / 3)) / 2
    )


@both_forms
@in_place_or_not
@pytest.mark.parametrize("bounds", [(), (0.5, 0.75)])
def test_rrelu_in_training_mode_draws_each_slope_afresh(service, form, in_place, bounds):
    lower, upper = bounds or (1 / 8, 1 / 3)
    x = torch.randn(2, 50)
    file = module_file(form, nn.RReLU(*bounds, inplace=in_place).train(), x)
    model = succeeded(service.convert(file, npz([x.numpy()])))
    draw, prelu = model["graph"]["nodes"]
    assert (draw["op_type"], prelu["op_type"], prelu["inputs"][1]) == ("RandomUniformLike", "PRelu", draw["outputs"][0])
    assert model["verification"]["status"] == "partial"
    assert warning_codes(model) == ["training_mode"]

    first, second = (-service.outputs(model, [-np.ones((200, 50), np.float32)])[0] for _ in range(2))
    assert lower - 1e-6 <= first.min() < lower + 0.01
    assert upper - 0.01 < first.max() <= upper + 1e-6
    assert first.mean() == pytest.approx((lower + upper) / 2, abs=0.005)
    assert first.std() == pytest.approx((upper - lower) / math.sqrt(12), rel=0.05)
    assert (first != second).mean() > 0.99
    assert (service.outputs(model, [np.full((3, 50), 2, np.float32)])[0] == 2).all()


@both_forms
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("slopes", "shape"), [(1, (1, 3, 2, 2)), (3, (1, 3, 2, 2)), (3, (2, 3)), (3, (1, 3, 3)), (1, (5,))]
)
def test_prelu_keeps_its_slope_small(service, form, dtype, slopes, shape):
    layer = nn.PReLU(slopes, dtype=dtype)
    nn.init.uniform_(layer.weight, -1, 1)
    x = torch.randn(shape, dtype=dtype)
    model = served(service, module_file(form, layer, x), x, torch.randn(4, *shape[1:], dtype=dtype))
    assert max(math.prod(weight["shape"]) for weight in model["graph"]["initializers"]) == slopes
    assert not {"Expand", "Tile"} & set(op_types(model))
    assert dtype == torch.float64 or op_types(model) == ["PRelu"]
    assert model["warnings"] == []


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("slope_shape", [(1, 3, 2, 2), (2,), (3, 1, 1), (1,), ()])
def test_uploaded_prelu_broadcasts_its_slope(service, dtype, slope_shape):
    random = np.random.default_rng(0)
    x, slope = (np.asarray(random.normal(size=shape), dtype) for shape in ((1, 3, 2, 2), slope_shape))
    model = succeeded(service.convert(one_node("PRelu", dtype, x.shape, slope)))
    np.testing.assert_array_equal(service.outputs(model, [x])[0], np.where(x > 0, x, x * slope))
    assert {"name": "c0", "dtype": dtype, "shape": list(slope_shape)} in model["graph"]["initializers"]


@pytest.mark.parametrize(("shape", "slope_shape"), [([1, 3, 2, 2], [3]), ([1, 3], [2, 3]), ([3], [1, 3])])
def test_a_slope_that_cannot_broadcast_is_refused_with_both_shapes(service, shape, slope_shape):
    reply = service.convert(one_node("PRelu", "float32", shape, np.ones(slope_shape, np.float32)))
    detail = refusal(reply, 422, "invalid_model")
    assert f"slope of shape {slope_shape}" in detail
    assert f"input of shape {shape}" in detail


@both_forms
@pytest.mark.parametrize(
    ("pads", "shape"),
    [
        ((3, 1), (2, 2, 4)), ((2, 2), (2, 5)), ((1, 1, 2, 0), (1, 1, 3, 3)), ((1, 3, 2, 4), (2, 3, 5, 4)),
        ((1, 3, 2, 4), (3, 5, 4)), ((1, 2, 0, 1, 2, 1), (1, 2, 3, 3, 4)), ((1, 1, 1, 1, 1, 1), (2, 2, 3, 2)),
        ((3, -2), (2, 2, 4)), ((-2, 3, 2, -1), (1, 2, 4, 4)), ((1, -1, -1, 2, 0, 1), (1, 1, 3, 3, 3)),
    ],
)  # fmt: skip
def test_reflection_padding_is_one_pad_then_a_slice(service, form, pads, shape):
    layer = (nn.ReflectionPad1d, nn.ReflectionPad2d, nn.ReflectionPad3d)[len(pads) // 2 - 1](pads)
    x = torch.randn(shape)
    model = served(service, module_file(form, layer, x), x, torch.randn(3, *shape[1:-1], shape[-1] + 2))
    assert op_types(model) == (["Pad", "Slice"] if min(pads) < 0 else ["Pad"])
    assert model["graph"]["nodes"][0]["attributes"] == {"mode": "reflect"}


def test_a_reflection_longer_than_its_axis_fails_as_in_pytorch(service):
    model = succeeded(service.convert(traced(nn.ReflectionPad1d(3), torch.randn(1, 2, 8))))
    assert service.infer(model, [np.ones((1, 2, 3), np.float32)]).status_code == 422


@both_forms
@in_place_or_not
def test_elu(service, form, in_place):
    x = torch.randn(2, 5)
    model = served(service, module_file(form, nn.ELU(0.7, inplace=in_place), x), x, x * 40)
    (tiny,) = service.outputs(model, [np.full((1, 5), -1e-10, np.float32)])
    np.testing.assert_allclose(tiny, -0.7e-10, 1e-5)


EXTREMES = (
    "(x.{0}(), torch.{0}(x, y), *x.{0}(1), *x.{0}(0, keepdim=True), *x.{0}(-1), *torch.{0}(x, dim=-2, keepdim=True))"
)
NAN = math.nan


@both_forms
@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize(
    "awkward",
    [
        torch.tensor([[2.0, 2, -1, -1], [0, 0, 0, 0], [NAN, 1, NAN, 9], [1, -math.inf, math.inf, NAN]]),
        torch.tensor([[2.0, NAN, -1, -1], [5, 5, 5, 5], [1, 2, 3, 4]], dtype=torch.float64),
        torch.tensor([[True, False, True, False], [False] * 4, [True] * 4]),
        torch.tensor([[2**62 + 1, 2**62, 2**62 + 1, -(2**63)], [7, 7, 7, 7], [-(2**53) - 1, -(2**53), 0, 2**33]]),
    ],
    ids=["float32", "float64", "bool", "int64"],
)
def test_max_and_min_in_all_three_forms(service, form, name, awkward):
    example = tuple(torch.randn(2, 4).mul(9).to(awkward.dtype) for _ in range(2))
    file = expression_file(form, EXTREMES.format(name), *example)
    served(service, file, example, (awkward, awkward.flip(0, 1)))


@both_forms
@pytest.mark.parametrize(
    ("expression", "dtype"),
    [("x.erf()", dtype) for dtype in (torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool)]
    + [("x.erf_()", torch.float32)],
)
def test_erf(service, form, expression, dtype):
    x = torch.linspace(-4 * dtype.is_signed, 4, 33).to(dtype)
    assert served(service, expression_file(form, expression, x), x, x[:7])["outputs"][0]["dtype"] == "float32"


@both_forms
@pytest.mark.parametrize("expression", ["x.erf()", "x.erf_()"])
def test_erf_keeps_the_digits_of_float64(service, form, expression):
    x = torch.randn(3, dtype=torch.float64)
    extremes = torch.tensor([0, 1e-300, -1e-9, 30, 1e300, math.inf, -math.inf, NAN], dtype=torch.float64)
    grid = torch.cat([torch.linspace(-7, 7, 20001, dtype=torch.float64), extremes])
    assert served(service, expression_file(form, expression, x), x, grid, tolerance=1e-13)["warnings"] == []


@both_forms
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_log_sigmoid_is_finite_far_from_zero(service, form, dtype):
    x, tails = torch.randn(6, dtype=dtype), torch.tensor([-1e4, -200, -30, 0, 30, 200], dtype=dtype)
    model = served(service, module_file(form, nn.LogSigmoid(), x), x, tails)
    np.testing.assert_allclose(service.outputs(model, [tails.numpy()])[0][:5], F.logsigmoid(tails)[:5], rtol=1e-6)
