import onnx

from engine.optimise.cuda_kernels import TABLE, cuda_support
from engine.options import DEFAULT_OPSET
from tests.support.models import one_node
from tests.support.onnx_models import converted, parsed


def support(file):
    return cuda_support(converted(file).description)


def test_no_cuda_kernel_lags_behind_the_default_opset():
    operators = {line.split()[0] for line in TABLE.read_text().splitlines()[1:]} - {"Scatter", "Upsample"}  # retired
    nodes = [{"op_type": op, "domain": "", "inputs": [], "attributes": {}} for op in operators if onnx.defs.has(op)]
    assert (
        len(nodes) > 140
        and cuda_support({"inputs": [], "graph": {"opset": DEFAULT_OPSET, "nodes": nodes}})["opset_supported"]
    )


def test_each_reason_is_told_apart():
    assert support(one_node("ThresholdedRelu", "float32", [2], opset=21)) == {"opset_supported": True, "cpu_nodes": []}
    assert support(one_node("ThresholdedRelu", "float32", [2], opset=22)) == {
        "opset_supported": False,
        "cpu_nodes": [{"op_type": "ThresholdedRelu", "count": 1, "reason": "no CUDA kernel at opset 22"}],
    }
    assert support(one_node("Relu", "int32", [2]))["cpu_nodes"][0]["reason"] == "no CUDA kernel for int32"


def test_bodies_are_looked_into():
    body = "() => (float d) { d = Det(x) }"
    file = parsed(
        f"(bool c, float[2, 2] x) => (float y) {{ y = If<then_branch = a {body}, else_branch = b {body}>(c) }}"
    )
    assert support(file)["cpu_nodes"] == [{"op_type": "Det", "count": 2, "reason": "no CUDA kernel"}]
