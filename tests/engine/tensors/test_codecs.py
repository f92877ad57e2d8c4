import json

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from engine.errors import GraphferryError
from engine.tensors.dtypes import DTYPES, name_of
from engine.tensors.frames import to_buffers, unpack
from engine.tensors.json_bulk import parse_bulk
from engine.tensors.json_in import parse_json, read_inputs, read_tensor
from engine.tensors.json_out import write_datum
from engine.tensors.ports import TensorSpec

quick = settings(derandomize=True, max_examples=300, deadline=None, database=None)
NUMERIC = ["bool", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"]
tensors = arrays(st.sampled_from(NUMERIC), array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
leaves = (
    st.integers(-(2**65), 2**65) | st.integers(-3, 300) | st.floats() | st.sampled_from([True, None, "NaN", "1", {}])
)
nested = st.recursive(leaves, lambda inner: st.lists(inner, min_size=1, max_size=2), max_leaves=8)


@quick
@given(tensors, st.booleans())
def test_json_round_trips_exactly_and_is_strict(array, transposed):
    array = array.T if transposed else array
    parsed = json.loads(orjson.dumps(write_datum(array)), parse_constant=pytest.fail)
    np.testing.assert_array_equal(read_tensor("x", parsed, name_of(array.dtype)), array, strict=True)


@quick
@given(nested | tensors.map(np.ndarray.tolist), st.sampled_from(NUMERIC), st.sampled_from(["named", "bare", "object"]))
def test_the_bulk_parser_agrees_with_the_plain_one(value, dtype, form):
    ports = [TensorSpec("x", dtype, None)]
    inputs = {"named": {"x": value}, "bare": value, "object": {"x": {"data": value}}}[form]
    body = json.dumps({"model": "m", "inputs": inputs}).encode()

    def outcome(request):
        try:
            array = read_inputs(ports, request["inputs"])["x"]
        except GraphferryError as error:
            return error.code
        return array.dtype, array.shape, array.tobytes()

    plain = parse_json(body, "body")
    assert outcome(parse_bulk(body, lambda _: ports) or plain) == outcome(plain)


def test_the_bulk_parser_takes_ordinary_bodies_and_leaves_hidden_lists():
    def parse(data):
        return parse_bulk(
            b'{"model": "m", "outputs": ["y"], "inputs": {"x": %b}}' % data,
            lambda _: [TensorSpec("x", "float32", None)],
        )

    assert parse(b"[[1, 2.5], [3, 4]]")["inputs"]["x"].tolist() == [[1, 2.5], [3, 4]]
    assert parse(b'{"shape": [1, 2], "data": [1, 2]}')["inputs"]["x"]["data"].tolist() == [1, 2]
    assert parse(b"[[1, [2]], [3, 4]]") is parse(b"[[1], [2, 3, 4]]") is None


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "uint8"),
        (300, "uint8"),
        (-1, "uint64"),
        (2**63, "int64"),
        (-(2.0**63), "int64"),
        (2, "bool"),
        (1e5, "float16"),
        (1, "string"),
    ],
)
def test_a_value_that_would_change_is_refused(value, dtype):
    with pytest.raises(GraphferryError, match=dtype):
        read_tensor("x", [value], dtype)


def test_values_that_do_not_change_are_taken():
    assert read_tensor("x", [2.0, 2**63 - 1], "int64").tolist() == [2, 2**63 - 1]
    assert read_tensor("x", [1, False], "bool").tolist() == [True, False]
    assert read_tensor("x", 0.1, "float16") == np.float16(0.1)


def test_frames_carry_every_kind_and_dtype():
    values = {name: np.arange(6).reshape(2, 3).astype(dtype).T for name, dtype in DTYPES.items() if name != "string"}
    values |= {
        "string": np.array([["é", ""]], dtype=object), "scalar": np.array(1.5), "empty": np.zeros((0, 3)), "absent": None,
        "sequence": [np.ones(1, np.uint8), np.ones(3)] * 200, "map": [{7: np.array(0.5)}, {"key": np.array(1)}],
    }  # fmt: skip
    unpacked, metadata = unpack(b"".join(to_buffers(values, ["any", "metadata"])))
    assert (repr(unpacked), metadata) == (repr(values), ["any", "metadata"])


@pytest.mark.parametrize(
    "body", [b'{"model": "m", "inputs": [1], %b}', b'{"model": "m", "inputs": [1], "outputs": {%b}}']
)
def test_the_bulk_parser_leaves_objects_that_it_would_read_in_quadratic_time(body):
    def parse(count):
        keys = b", ".join(b'"%d": 0' % number for number in range(count))
        return parse_bulk(body % keys, lambda _: [TensorSpec("x", "float32", None)])

    assert (parse(3)["inputs"].tolist(), parse(40_000)) == ([1], None)
