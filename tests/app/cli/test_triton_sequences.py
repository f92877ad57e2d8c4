"""A repository whose config has `sequence_batching`."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.app.cli.test_folders import lay_out
from tests.app.triton_clients import GrpcClient, HttpClient
from tests.support.models import from_source
from tests.support.onnx_models import parsed


@pytest.fixture
def client(service, request):
    with request.param(service) as connected:
        yield connected


@pytest.mark.parametrize(("backend", "client"), [("onnxruntime", HttpClient), ("onnxruntime", GrpcClient), ("pytorch", HttpClient)], indirect=["client"])  # fmt: skip
def test_a_config_s_state_and_controls_are_supplied(graphferry, client, backend):
    x, h, start, end, number, y, g = ("x", "h__4", "start__1", "end__2", "id__3", "y__0", "g__1")
    graph = f"""(float[n, 1] {x}, float[n, 1] {start}, float[n, 1] {end}, int64[n, 1] {number}, float[n, m] {h}) => (float[n, k] {y}, float[n, j] {g}) {{
        {g} = Concat<axis=1>({h}, {x})  f = Cast<to=1>({number})  {y} = Concat<axis=1>({start}, {end}, f, {g}) }}"""
    source = "g = torch.cat([h, x], 1)\nreturn torch.cat([start, end, number.float(), g], 1), g"
    file = ("onnx", parsed(graph)) if backend == "onnxruntime" else ("pt", from_source(source, "x, start, end, number, h"))  # fmt: skip
    lay_out("repository", {
        f"{backend}-echo/config.pbtxt": f"""
            backend: "{backend}" max_batch_size: 4
            input {{ name: "{x}" data_type: TYPE_FP32 dims: 1 }} output {{ name: "{y}" data_type: TYPE_FP32 dims: -1 }}
            sequence_batching {{
              max_sequence_idle_microseconds: 5000000 oldest {{ max_candidate_sequences: 4 }}
              control_input [{{ name: "{end}" control [{{ kind: CONTROL_SEQUENCE_END fp32_false_true: [-1, 2] }}] }},
                             {{ name: "{start}" control [{{ kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] }}] }},
                             {{ name: "{number}" control [{{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT64 }}] }}]
              state {{ input_name: "{h}" output_name: "{g}" data_type: TYPE_FP32 dims: -1
                       initial_state {{ name: "zeros" data_type: TYPE_FP32 dims: 2 zero_data: true }} }} }}""",
        f"{backend}-echo/1/model.{file[0]}": file[1],
    })  # fmt: skip
    ran = graphferry("convert", "repository")
    assert ran.code == 0, ran.out

    def step(value, **sequence):
        tensor = client.input(x, np.float32([[value]]))
        return client.infer(f"{backend}-echo", [tensor], **sequence).as_numpy(y)[0].tolist()

    assert step(5, sequence_id=9, sequence_start=True) == [1, -1, 9, 0, 0, 5]
    assert step(6, sequence_id=9) == [0, -1, 9, 0, 0, 5, 6]
    assert step(7, sequence_id=9, sequence_end=True) == [0, 2, 9, 0, 0, 5, 6, 7]
    for sequence, cause in (({"sequence_id": 9}, "no state for this sequence"), ({}, "needs a sequence_id")):
        with pytest.raises(InferenceServerException, match=cause):
            step(8, **sequence)
    assert [each["name"] for each in client.get_model_metadata(f"{backend}-echo")["inputs"]] == [x]
    assert client.get_model_config(f"{backend}-echo").keys() & {"sequence_batching", "dynamic_batching"} == {"sequence_batching"}  # fmt: skip
    assert "sequence_batching" in graphferry("convert", "repository", "-o", "out").out
