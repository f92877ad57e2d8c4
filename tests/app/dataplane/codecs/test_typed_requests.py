"""Requests as people type them, and as their shells and editors encode them."""

import io
import json

import numpy as np
import pytest

from tests.support.models import one_node
from tests.support.parity import refusal
from tests.support.service import decode, succeeded

NEGATE = one_node("Neg", "float32", ["n", 2])
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
ROWS = np.array([[1, 2], [3, 4.5]])


@pytest.fixture(scope="module")
def negate(service):
    return succeeded(service.convert(NEGATE))["id"]


def assert_negated(reply, rows=ROWS):
    np.testing.assert_array_equal(decode(succeeded(reply)["outputs"]["y"]), -rows)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("repeats", [1, 900], ids=["small", "large"])
def test_a_body_in_any_unicode_encoding(service, negate, encoding, repeats):
    rows = np.tile(ROWS, (repeats, 1))
    text = json.dumps({"model": negate, "inputs": {"x": rows.tolist()}}) + "\r\n"
    assert_negated(service.client.post("/infer", content=text.encode(encoding)), rows)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_form_fields_in_any_unicode_encoding(service, encoding):
    fields = {
        "signature": [{"name": "é", "shape": [-1, 2]}],
        "example": {"é": [[1, 2]]},
        "inputs": {"é": ROWS.tolist()},
    }
    files = {
        name: (name, (json.dumps(value, ensure_ascii=False) + "\r\n").encode(encoding))
        for name, value in fields.items()
    }
    assert_negated(service.client.post("/infer", files={"model": NEGATE, **files}))


@pytest.mark.parametrize("kind", [None, "application/x-www-form-urlencoded", "text/plain; charset=utf-8"])
def test_a_body_with_any_content_type(service, negate, kind):
    body = json.dumps({"model": negate, "inputs": ROWS.tolist()})
    assert_negated(service.client.post("/infer", content=body, headers={"Content-Type": kind} if kind else {}))


@pytest.mark.parametrize(("dtype", "axis"), [("float", -1), ("FP32", None), ("torch.float32", "-1"), ("np.float32", "?"), ("f32", "None"), ("tensor(float)", -1.0)])  # fmt: skip
def test_dtypes_and_free_axes_as_other_tools_spell_them(service, negate, dtype, axis):
    model = succeeded(service.convert(NEGATE, signature=[{"dtype": dtype, "shape": [axis, 2]}]))
    assert model["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 2]}]
    tensor = {"dtype": dtype, "shape": [-1, 2], "data": ROWS.ravel().tolist()}
    assert_negated(service.client.post("/infer", json={"model": negate, "inputs": {"x": tensor}}))


@pytest.mark.parametrize("save", [np.save, np.savez])
@pytest.mark.parametrize(
    "array", [ROWS, np.asfortranarray(ROWS, np.float32), np.asfortranarray(ROWS, ">f8")], ids=range(3)
)
def test_numpy_files_of_another_float_or_order(service, negate, save, array):
    file = io.BytesIO()
    save(file, array)
    assert_negated(service.client.post("/infer", data={"model": negate}, files={"inputs": file.getvalue()}))


def test_a_missing_batch_axis_is_named(service, negate):
    reply = service.client.post("/infer", json={"model": negate, "inputs": [1, 2]})
    assert "The batch axis seems to be missing: send shape [1, 2]" in refusal(reply, 422, "invalid_input")


@pytest.mark.parametrize(
    ("body", "words"),
    [("{model: net, inputs: [[1, 2]]}", "shell"), ("'{model:net}'", "shell"), ("{'model': 'net'}", "json.dumps"), ("request.json", "-d @")],
)  # fmt: skip
def test_a_body_that_a_shell_or_python_mangled_gets_a_hint(service, body, words):
    assert words in refusal(service.client.post("/infer", content=body), 400, "bad_request")
