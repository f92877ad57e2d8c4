import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

from engine.backends.onnxruntime.session import Session
from engine.errors import Code, GraphferryError
from tests.support.models import one_node, onnx_file, port
from tests.support.onnx_models import converted, parsed, run
from tests.support.parity import Local, op_types


@pytest.mark.parametrize(("opset", "served_as"), [(6, 13), (11, 11), (onnx.defs.onnx_opset_version(), 26)])
def test_an_opset_that_onnx_runtime_does_not_read_is_converted(opset, served_as):
    local = Local(one_node("Add", "float32", [2], np.ones(2, np.float32), opset=opset))
    assert (local.model["graph"]["opset"], local(torch.zeros(2))[0].tolist()) == (served_as, [1, 1])


def test_an_old_opset_loses_no_digits():
    assert Local(one_node("Erf", "float64", [2], opset=9)).model["warnings"] == []


def test_local_functions_are_inlined_and_legalised():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "own" : 1]> test (double[2] x) => (double[2] y) { y = own.Curve(x) }
        <domain: "own", opset_import: ["" : 21]> Curve (a) => (b) { b = Erf(a) }
    """)
    local, x = Local(model.SerializeToString()), torch.tensor([0.3, -2], dtype=torch.float64)
    assert "Curve" not in op_types(local.model)
    np.testing.assert_allclose(local(x)[0], x.erf(), rtol=1e-13)


def test_a_sequence_of_maps():
    scores = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    node = helper.make_node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[3, 7])
    local = Local(
        onnx_file(
            [node],
            [port("x", "float32", ["n", 2])],
            [helper.make_value_info("y", helper.make_sequence_type_proto(scores))],
        )
    )
    assert local.model["outputs"] == [
        {"name": "y", "dtype": "float32", "shape": None, "kind": "sequence", "key": "int64"}
    ]
    assert Session(local.onnx).run({"x": np.array([[0.25, 0.75]], np.float32)})["y"] == [{3: 0.25, 7: 0.75}]


def test_a_signature_renames_an_axis_everywhere_and_refuses_a_clash():
    file = onnx_file(
        [helper.make_node("Add", ["a", "b"], ["y"])],
        [port(n, "float32", ["N"]) for n in "ab"],
        [port("y", "float32", [-1])],
    )
    model = Local(file, signature=[{"name": "first", "shape": ["batch"]}]).model
    assert [(entry["name"], entry["shape"]) for entry in model["inputs"] + model["outputs"]] == [
        (n, ["batch"]) for n in ("first", "b", "y")
    ]
    for entry in ({"name": "y"}, {"name": "b"}, {"shape": []}, {"dtype": "int64"}):
        with pytest.raises(GraphferryError) as raised:
            Local(file, signature=[entry])
        assert raised.value.code == Code.INVALID_INPUT


def test_untidy_files_that_onnx_runtime_takes():
    """Unsorted nodes that share a name, sparse tensors, no graph name, an unused domain, and non-standard operators."""
    model = onnx.load_from_string(
        parsed(
            """(float[1,4] x) => (float[1,4] y) <float[4] one = {1, 1, 1, 1}> {
                [same] y = Add(n, k)
                [same] n = LayerNormalization(m, one)
                m = SimplifiedLayerNormalization(s, one)
                s = Add(x, w)
            }""",
            14,
            domains=', "org.unused" : 3',
        )
    )
    values = onnx.numpy_helper.from_array(np.array([4, 2], np.float32), "w")
    flat, pairs = (onnx.numpy_helper.from_array(np.array(indices)) for indices in ([1, 3], [[0, 0], [0, 2]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, flat, [4]))
    model.graph.node.append(
        helper.make_node("Constant", [], ["k"], sparse_value=helper.make_sparse_tensor(values, pairs, [1, 4]))
    )
    model.graph.name = ""
    result = run(converted(model.SerializeToString()), x=np.array([[0, 0, 0, 2]], np.float32))["y"]
    np.testing.assert_allclose(result, [[3, 1, 1, 1]], atol=1e-4)


def test_a_download_that_was_legalised_can_be_uploaded_and_legalised_again():
    model = onnx.load_from_string(converted(one_node("Erf", "float64", [1])).onnx.graph)
    model.graph.node.append(helper.make_node("Softsign", ["y"], ["z"]))
    model.graph.output[0].name = "z"
    assert run(converted(model.SerializeToString()), x=np.array([9.0]))["z"].tolist() == [0.5]


def test_lists_in_a_loop_are_left_alone_while_their_items_are_legalised():
    file = parsed("""(double[2] x, int64 n) => (seq(double[2]) y) {
        empty = SequenceEmpty <dtype = 11> ()
        y = Loop (n, , empty) <body = step (int64 i, bool go, seq(double[2]) items) => (bool on, seq(double[2]) more) {
            on = Identity(go)  item = Softsign(x)  more = SequenceInsert(items, item)
        }>
    }""")
    model, x = converted(file), np.array([1.0, -3.0])
    assert [[item.tolist() for item in run(model, x=x, n=np.array(n))["y"]] for n in (0, 2)] == [[], [[0.5, -0.75]] * 2]
