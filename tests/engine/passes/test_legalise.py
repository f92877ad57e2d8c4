import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator

from engine.backends.onnxruntime.session import Session
from engine.errors import GraphferryError
from engine.tensors.torch_arrays import to_tensor
from tests.support.models import one_node
from tests.support.parity import Local, converts, warning_codes

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def samples(dtype):
    return [
        (torch.randn(n, 4).mul(9).long() % 2 if dtype == torch.bool else torch.randn(n, 4) * 9).to(dtype)
        for n in (3, 5)
    ]


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *FLOATS], ids=str)
def test_structural_and_ordering_operators_load_in_every_dtype(dtype):
    def everything(x):
        y = x.flip(0)
        return (
            torch.where(x > y, x, y), x.maximum(y), x.amax(0), *x.min(1), x.sort()[0], x.tril(), F.pad(x, (1, 2)), x.repeat(2, 1),
            x[:1].expand(3, -1), x.nonzero(), x.cumsum(1), x.sum(0), x + y, x * y, x == y, x.scatter(1, x.argsort(stable=True), y),
        )  # fmt: skip

    assert converts(everything, *samples(dtype)).model["warnings"] == []


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS], ids=str)
def test_arithmetic_loads_in_every_dtype(dtype):
    def everything(x):
        image = x[None, None]
        return (
            x.relu(),
            x.clamp(1, 5),
            -x,
            x.abs(),
            x @ x.t(),
            F.linear(x, x),
            x % 3,
            x // 2,
            x.sigmoid(),
            F.max_pool2d(image, 2),
        )

    assert "precision_reduced" not in warning_codes(converts(everything, *samples(dtype)).model)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_layers_load_in_every_float(dtype):
    kernel = torch.randn(2, 1, 2, 2).to(dtype)

    def everything(x):
        image = x[None, None] / 9
        return (
            F.conv2d(image, kernel),
            F.avg_pool2d(image, 2),
            F.gelu(x),
            F.layer_norm(x, [4]),
            x.softmax(1),
            F.elu(x),
            x.erf(),
        )

    assert "precision_reduced" not in warning_codes(converts(everything, *samples(dtype)).model)


UPLOADS = [
    *(
        (name, "float64", (), {})
        for name in [
            "Erf",
            "Tan",
            "Atan",
            "Asin",
            "Acos",
            "Sinh",
            "Cosh",
            "Asinh",
            "Atanh",
            "Softplus",
            "Softsign",
            "Mish",
            "Gelu",
        ]
    ),
    *((name, "float64", (), {"alpha": 0.5}) for name in ("Elu", "LeakyRelu", "HardSigmoid")),
    ("Selu", "float64", (), {"alpha": 2.0, "gamma": 3.0}),
    ("GlobalAveragePool", "float64", (), {}),
    ("Conv", "float64", (np.arange(8.0).reshape(2, 1, 2, 2),), {"group": 2, "pads": [1, 0, 0, 1], "strides": [2, 1]}),
    ("Relu", "int64", (), {}),
    ("Max", "int16", (np.int16(3),), {}),
]


@pytest.mark.parametrize(
    ("op_type", "dtype", "constants", "attributes"), UPLOADS, ids=lambda v: v if isinstance(v, str) else ""
)
def test_an_upload_without_a_kernel_is_rewritten_without_loss(op_type, dtype, constants, attributes):
    x = (np.random.default_rng(0).uniform(-1, 1, (2, 2, 3, 4)) * (0.99 if dtype == "float64" else 99)).astype(dtype)
    file = one_node(op_type, dtype, x.shape, *constants, **attributes)
    local = Local(file)
    exact = {"Erf": torch.erf, "Gelu": F.gelu}.get(op_type)  # ONNX's reference computes erf in float32
    expected = (
        exact(to_tensor(x)).numpy() if exact else ReferenceEvaluator(onnx.load_from_string(file)).run(None, {"x": x})[0]
    )
    np.testing.assert_allclose(local(to_tensor(x))[0], expected, rtol=1e-12, atol=1e-14)
    assert local.model["warnings"] == []


@pytest.mark.parametrize(("op_type", "dtype"), [("Erf", "float64"), ("Relu", "int64"), ("Tanh", "bfloat16")])
def test_onnx_runtime_still_lacks_these_kernels(op_type, dtype):
    model = onnx.load_from_string(one_node(op_type, dtype, [2]))
    model.ir_version = 10
    with pytest.raises(GraphferryError, match="Could not find an implementation"):
        Session(model.SerializeToString())


def test_a_node_that_would_lose_digits_is_refused():
    attrs = {"mode": "linear", "antialias": 1}
    with pytest.raises(
        GraphferryError, match="Resize: it has no kernel for float64, and another dtype would lose digits"
    ):
        Local(one_node("Resize", "float64", [4], np.float32([]), np.float32([0.5]), **attrs))


def test_a_tiny_float64_constant_is_not_optimised_away():
    x = torch.tensor([0.0, 1.0], dtype=torch.float64)
    converts(lambda x: ((x + 1e-300).log(), (1e-300 - x).abs().log(), (x * (1 + 1e-10) - x) * 1e10), x)


@pytest.mark.parametrize("opset", [18, 19, 20, 22, 23])
def test_each_opset(opset):
    def several(x):
        pooled = F.avg_pool2d(F.gelu(x), 2)
        return F.grid_sample(x, pooled.permute(0, 2, 3, 1), align_corners=True), torch.fft.rfft(x, 600).abs(), *x.max(1)

    assert (
        converts(several, torch.randn(2, 2, 4, 4), torch.randn(3, 2, 4, 4), opset=opset).model["graph"]["opset"]
        == opset
    )


def test_float16_is_rounded_after_each_step():
    a, b = torch.randn(2, 4000).half() * 30
    converts(
        lambda a, b: (a.div(b, rounding_mode="trunc"), (a + b).floor(), (a * 900 * 900).isinf()), (a, b), tolerance=1e-9
    )
