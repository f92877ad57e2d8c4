import pytest

from engine.errors import GraphferryError
from engine.options import Options, validate
from engine.store.folder import BuildSpec
from engine.store.publication import Publication

EVERYTHING = {"signature": [{"name": "x", "dtype": "FP32", "shape": ["n", "4", -1]}, {}], "opset": "19", "method": "encode", "runtime": "Auto", "precision": "half"}  # fmt: skip


@pytest.mark.parametrize(
    ("form", "model_id"),
    [
        ({}, "9085dd399bc49e40"),
        ({"signature": [], "method": "forward", "runtime": "ONNXRuntime", "precision": "fp32"}, "9085dd399bc49e40"),
        (EVERYTHING, "3035f26158c65492"),
    ],
)
def test_ids_are_those_that_stores_already_hold(form, model_id):
    options = validate(Options, form)
    assert BuildSpec("source", ["example"], options).id == model_id
    assert Options.from_json(options.to_json()) == options


def test_a_gradient_model_keeps_its_id():
    assert (
        BuildSpec("source", ["example"], Options(gradient={"inputs": ["x"], "outputs": None})).id == "2c38dbb16f1c86f9"
    )


@pytest.mark.parametrize(
    ("model", "form", "detail"),
    [
        (Options, {"opset": "0"}, "'opset' must be a whole number such as 21, not '0'."),
        (Options, {"runtime": "tvm"}, "'runtime' must be onnxruntime, torch or auto, not 'tvm'."),
        (Options, {"precision": "int4"}, "'precision' must be float32, tf32, float16, bfloat16 or int8, not 'int4'."),
        (Options, {"method": "a.b"}, "'method' must be the name of a method, such as forward, not 'a.b'."),
        (Publication, {"batching": "maybe"}, "'batching' must be true or false, not 'maybe'."),
    ],
)
def test_an_error_says_what_is_expected(model, form, detail):
    with pytest.raises(GraphferryError) as raised:
        validate(model, form)
    assert (raised.value.code, raised.value.detail) == ("bad_request", detail)
