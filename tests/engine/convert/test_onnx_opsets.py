import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from engine.backends.onnxruntime.session import Session
from engine.errors import Code, GraphferryError
from tests.support.onnx_models import converted, parsed, run

NEWEST = onnx.defs.onnx_opset_version()
X = np.random.default_rng(0).normal(size=(2, 3, 3, 3)).astype(np.float32)
CHANNELS = np.array([1, 2, 3], np.float32).reshape(3, 1, 1)


def on_x(body, opset, result="float[?,?,?,?]", **options):
    return parsed(f"(float[2,3,3,3] x) => ({result} y) <float[3] c = {{1, 2, 3}}> {{ {body} }}", opset, **options)


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (1, "y = Add <broadcast = 1, axis = 1, consumed_inputs = [0, 0]> (x, c)", X + CHANNELS),
        (6, "y = Mul <broadcast = 1> (x, c)", X * CHANNELS.ravel()),
        (1, 'b = Greater <broadcast = 1, axis = 1> (x, c)  y = Cast <to = "FLOAT"> (b)', X > CHANNELS),
        (6, "y = PRelu (x, c)", np.where(X > 0, X, X * CHANNELS)),
        (1, "y = Concat (x, x)", np.concatenate([X, X], 1)),
        (1, "y = Pad <paddings = [0, 0, 0, 1, 0, 0, 0, 0]> (x)", np.pad(X, [(0, 0), (0, 0), (0, 0), (1, 0)])),
        (4, "y = Reshape <shape = [0, 1, 1, -1]> (x)", X.reshape(2, 1, 1, -1)),
        (1, "y = Upsample <height_scale = 2.0, width_scale = 1.0> (x)", X.repeat(2, 2)),
        (1, "n = Constant <value = float {2}> ()  a = Constant <value = float {3}> ()  y = Tile (x, n, a)", np.tile(X, 2)),
        (1, "y = GlobalLpPool <p = 2.0> (x)", np.sqrt((X * X).sum((2, 3), keepdims=True))),
        (6, "y = BatchNormalization <is_test = 1, epsilon = 0.0> (x, c, c, c, c)", (X - CHANNELS) * CHANNELS**0.5 + CHANNELS),
        (6, "y = Dropout <is_test = 1> (x)", X),
        (6, "y = ImageScaler <scale = 2.0, bias = [1.0, 2.0, 3.0]> (x)", 2 * X + CHANNELS),
        (5, "y = Clip <min = 0.0> (x)", X.clip(0)),
    ],
)  # fmt: skip
def test_an_opset_from_before_onnx_runtime_keeps_its_meaning(opset, body, expected):
    np.testing.assert_allclose(run(converted(on_x(body, opset, ir_version=3)), x=X)["y"], expected, 1e-5, 1e-6)


def test_weights_that_ir_3_lists_as_inputs_are_not_inputs():
    model = converted(
        parsed("(float[3] c, float[3] x) => (float[3] y) <float[3] c = {1, 2, 3}> { y = Add(x, c) }", 8, 3)
    )
    assert [entry["name"] for entry in model.description["inputs"]] == ["x"]
    assert run(model, x=np.ones(3, np.float32))["y"].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("own", "asked", "body"),
    [
        (13, 11, "y = Softmax <axis = 1> (x)"),
        (13, 9, "y = LogSoftmax (x)"),
        (13, 11, "y = Hardmax <axis = 0> (x)"),
        (11, 13, "y = Hardmax <axis = 2> (x)"),
        (11, 21, "y = Softmax (x)"),
        (9, 21, 's = Constant <value = float[4] {1, 1, 2, 1.7}> ()  y = Upsample <mode = "linear"> (x, s)'),
        (9, 13, "s = Constant <value = float[4] {1, 1, 3, 1.7}> ()  y = Upsample (x, s)"),
        (10, 18, 's = Constant <value = float[4] {1, 1, 0.7, 1.7}> ()  y = Resize <mode = "linear"> (x, s)'),
        (10, 18, "s = Constant <value = float[4] {1, 1, 0.7, 1.7}> ()  y = Resize (x, s)"),
        (10, 16, "r = Constant <value = float[1,4] {0, 0, 2, 1}> ()  i = Constant <value = int64[1] {1}> ()  y = RoiAlign (x, r, i)"),
        (21, 13, "y, z = Split <axis = 1, num_outputs = 2> (x)"),
        (21, 13, "s = Shape <start = -2> (x)  y = Expand (x, s)"),
        (21, 13, "y = BatchNormalization <training_mode = 0> (x, c, c, c, c)"),
        (21, 13, "g = Gelu (x)  y = LayerNormalization (g, c)"),
        (18, 18, "y = GroupNormalization <num_groups = 3> (x, c, c)"),
        (13, 28, "y = ReduceMean <axes = [1]> (x)"),
    ],
)  # fmt: skip
def test_an_opset_that_is_asked_for_gives_the_same_answers(own, asked, body):
    file = on_x(body, own)
    model = converted(file, opset=asked)
    assert (
        model.description["graph"]["opset"] == onnx.load_from_string(model.onnx.graph).opset_import[0].version == asked
    )
    np.testing.assert_allclose(run(model, x=X)["y"], Session(file).run({"x": X})["y"], 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("a = Abs(x)  y = Log1p(a)", "float[?,?,?,?]"),
        ("y = Expm1(x)", "float[?,?,?,?]"),
        ("y = SwiGLU(x, x)", "float[?,?,?,?]"),
        ("y = LogCumSumExp <axis = 1> (x)", "float[?,?,?,?]"),
        ("w = Constant <value = float[3,1] {1, 2, 3}> ()  y = Gemm(x, w)", "float[?,?,?,?]"),
        ("n = Constant <value = int64 {5}> ()  y = HammingWindow(n)", "float[?]"),
        ('i = Constant <value = int32[3,1] {0, 2, 0}> ()  y = ScatterND <reduction = "mean"> (c, i, c)', "float[?]"),
    ],
)
def test_the_newest_opset_is_converted_down(body, result):
    file = on_x(body, NEWEST, result)
    expected = ReferenceEvaluator(onnx.load_from_string(file)).run(None, {"x": X})[0]
    np.testing.assert_allclose(run(converted(file), x=X)["y"], expected, 1e-5, 1e-6)


def test_an_operator_whose_kernel_stops_at_an_earlier_opset():
    model = converted(on_x("y = GlobalLpPool(x)", 22))
    assert model.description["graph"]["opset"] == 21


PACKED = '(uint8[18] x) => (float[32] y) { y = DequantizePacked <format = "gguf:q4_0", shape = [32]> (x) }'


@pytest.mark.parametrize(
    ("file", "asked", "code", "words"),
    [
        (on_x("y = Relu(x)", 21), 99, Code.BAD_REQUEST, "from 7 to 28, not 99"),
        (on_x("y = Relu(x)", 21), 6, Code.BAD_REQUEST, "from 7 to 28, not 6"),
        (on_x("y = Trilu(x)", 21), 13, Code.BAD_REQUEST, "Trilu cannot be converted to opset 13.*from 7 to 28"),
        (on_x("y = Relu(x)", 99), None, Code.INVALID_MODEL, "opset 99.*opset_version=21"),
        (parsed(PACKED, NEWEST), None, Code.UNSUPPORTED_OP, "DequantizePacked cannot be converted"),
        (parsed("(uint8[n] x) => (uint8[?,?,?] y) { y = ImageDecoder(x) }"), None, Code.UNSUPPORTED_OP, "implement.*ImageDecoder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_what_cannot_be_converted_is_named(file, asked, code, words):
    with pytest.raises(GraphferryError, match=words) as raised:
        converted(file, opset=asked)
    assert raised.value.code == code
