"""What only gRPC has. tests/app/routes/test_oip.py runs the rest of the protocol over both transports."""

import asyncio
from pathlib import Path
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_tools import protoc
from onnx import helper
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse, ModelStreamInferResponse
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from app.dataplane.codecs.oip_grpc import messages
from app.grpc.calls import detail_of
from engine.errors import Code, GraphferryError
from tests.app.clients import FULL, INFER
from tests.app.processes import FOREVER, eventually
from tests.app.routes.test_sequences import summing
from tests.app.triton_clients import GrpcClient, HttpClient
from tests.support.grpc_requests import METHOD
from tests.support.models import onnx_file, port
from tests.support.service import succeeded

STREAM = METHOD.replace("ModelInfer", "ModelStreamInfer")
FIELDS = {
    "bool": "bool_contents", "int8": "int_contents", "int16": "int_contents", "int32": "int_contents", "int64": "int64_contents",
    "uint8": "uint_contents", "uint16": "uint_contents", "uint32": "uint_contents", "uint64": "uint64_contents",
    "float32": "fp32_contents", "float64": "fp64_contents", "string": "bytes_contents",
}  # fmt: skip
X = {"name": "x", "datatype": "FP32", "shape": [2]}


@pytest.fixture
def channel(guarded):
    with grpc.insecure_channel(guarded.grpc_address) as connected:
        yield connected


def key(text=INFER[0]):
    return {"authorization": f"Bearer {text}"}


def call(channel, body, path=METHOD, headers=None, **options):
    return channel.unary_unary(path).future(
        body, metadata=[*(key() if headers is None else headers).items()], **options
    )


def negate(values=(1, 2), **changes):
    fields = {"model_name": "neg", "inputs": [X | {"shape": [len(values)]}], "raw_input_contents": [np.float32(values).tobytes()]}  # fmt: skip
    return ModelInferRequest(**fields | changes).SerializeToString()


def typed(contents, **changes):
    return negate(inputs=[X | {"contents": contents} | changes], raw_input_contents=[])


def count_to(n, **changes):
    inputs = [{"name": "n", "datatype": "INT64", "contents": {"int64_contents": [n]}}]
    return ModelInferRequest(model_name="countdown", inputs=inputs, **changes).SerializeToString()


def test_the_definition_is_compiled_and_agrees_with_triton_s(tmp_path):
    folder, compiled = Path(messages.__file__).parent, tmp_path / "compiled"
    assert protoc.main(["protoc", f"-I{folder}", f"--descriptor_set_out={compiled}", "inference.proto"]) == 0
    stored, fresh = (FileDescriptorSet.FromString(path.read_bytes()) for path in (folder / "inference.binpb", compiled))
    assert stored == fresh, "run make generated"

    def kind(field):
        named, oneof = field.message_type or field.enum_type, field.containing_oneof
        return field.number, field.type, field.is_repeated, named and named.full_name, oneof and oneof.name

    def compare(ours, theirs):
        assert ours.full_name == theirs.full_name
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert kind(field) == kind(other)
            if field.message_type:
                compare(field.message_type, other.message_type)
            elif field.enum_type:
                assert len({tuple((v.name, v.number) for v in each.enum_type.values) for each in (field, other)}) == 1

    triton = service_pb2.DESCRIPTOR.services_by_name[messages.SERVICE.name].methods_by_name
    for method in messages.SERVICE.methods:
        compare(method.input_type, triton[method.name].input_type)
        compare(method.output_type, triton[method.name].output_type)


def test_every_other_method_of_triton_is_refused_with_its_cause(channel):
    triton = service_pb2.DESCRIPTOR.services_by_name[messages.SERVICE.name].methods_by_name
    for name in {*triton} - {*messages.SERVICE.methods_by_name}:
        answer = call(channel, b"", METHOD.replace("ModelInfer", name))
        cause = {"TraceSetting": "Tracing", "LogSettings": "The log"}.get(name, "Shared memory")
        assert (answer.code().name, answer.details().startswith(cause)) == ("UNIMPLEMENTED", True)


def test_health_and_reflection_need_no_key(channel):
    for name in ("", messages.SERVICE.full_name):
        assert HealthStub(channel).Check(HealthCheckRequest(service=name)) == HealthCheckResponse(status="SERVING")
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"grpc.health.v1.Health", messages.SERVICE.full_name} < {*database.get_services()}
    assert DescriptorPool(database).FindServiceByName("grpc.health.v1.Health").methods_by_name["Check"]
    file = database.FindFileContainingSymbol(messages.SERVICE.full_name)
    assert file == FileDescriptorProto.FromString(messages.SERVICE.file.serialized_pb)


def test_calls_without_a_key_can_hold_little(channel):
    check, silence = "/grpc.health.v1.Health/Check", SimpleQueue()
    for body, status in [(b"\xff", "INVALID_ARGUMENT"), (bytes(100_000), "RESOURCE_EXHAUSTED"), (b"\x0a\x01x", "NOT_FOUND")]:  # fmt: skip
        assert call(channel, body, check, {}).code().name == status
    stalled = [channel.stream_unary(check).future(iter(silence.get, None)) for _ in range(12)]
    assert call(channel, b"", check, {}).code().name == "OK"
    assert {(each.code().name, "too slowly" in each.details()) for each in stalled[:2]} == {("UNAVAILABLE", True)}
    for each in stalled:
        each.cancel()
        silence.put(None)


def test_a_burst_of_health_checks_is_answered(channel):
    check, queues = "/grpc.health.v1.Health/Check", [SimpleQueue() for _ in range(12)]
    burst = [channel.stream_unary(check).future(iter(each.get, None)) for each in queues]
    call(channel, b"", check, {}).result()  # all have begun by now, and none has its message
    for each in queues:
        each.put(b"")
        each.put(None)
    assert {each.code().name for each in burst} == {"OK"}


@pytest.mark.parametrize("size", [0, 4, 40_000])
def test_typed_contents_of_every_datatype(service, size):
    nodes = [helper.make_node("Identity", [dtype], [f"{dtype}_out"]) for dtype in FIELDS]
    inputs, outputs = ([port(d + end, d, [f"{d}_size"]) for d in FIELDS] for end in ("", "_out"))
    request = ModelInferRequest(model_name=succeeded(service.convert(onnx_file(nodes, inputs, outputs)))["id"])
    arrays = {"bool": np.array([True, False]), "string": np.array(["é".encode(), b"", b"a\0"], object)}
    arrays |= {d: np.array([np.iinfo(d).min, np.iinfo(d).max], d) for d in FIELDS if "int" in d}
    arrays |= {d: np.resize(np.array([np.nan, -np.inf, 0.1, 1], d), size) for d in FIELDS if "float" in d}
    for name, array in arrays.items():
        contents = {FIELDS[name]: array.tolist()}
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape, contents=contents)
    with grpc.insecure_channel(service.grpc_address) as channel:
        response = ModelInferResponse.FromString(call(channel, request.SerializeToString()).result())
        for name, array in arrays.items():
            np.testing.assert_array_equal(tritonclient.grpc.InferResult(response).as_numpy(f"{name}_out"), array, strict=True)  # fmt: skip
        request.inputs[2].contents.int_contents[0] = 128
        assert "expects int8" in call(channel, request.SerializeToString()).details()


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", "NOT_FOUND", "no model ''"), (negate(model_version="9"), "NOT_FOUND", "versions of 'neg'"), (negate(model_name="é\n%" * 9000), "NOT_FOUND", "'é\\n%"),
        *((body, "INVALID_ARGUMENT", "not a valid ModelInferRequest") for body in (negate()[:-1], b"\xff" * 20, b"\x0b", negate() + b"\x00\x00", b"\x0a\x01\xff", b"\x1a\x01\xff", negate() + b"\x2a\x01\xff")),
        (negate() + b"\x3a\x00" * 20_000, "INVALID_ARGUMENT", "more than 16384"), (negate(id="i" * 1_100_000), "RESOURCE_EXHAUSTED", "id"),
        (negate(inputs=[X | {"datatype": "FP64"}]), "INVALID_ARGUMENT", "FP32 but got 'FP64'"), (negate(inputs=[X | {"shape": [-2]}]), "INVALID_ARGUMENT", "sizes"),
        (negate(inputs=[X | {"shape": [1] * 40}]), "INVALID_ARGUMENT", "sizes"), (negate(outputs=[{"name": "z"}]), "INVALID_ARGUMENT", "'z'"),
        (negate(raw_input_contents=[bytes(4)]), "INVALID_ARGUMENT", "takes 8 bytes"), (negate(raw_input_contents=[]), "INVALID_ARGUMENT", "0 were given"),
        (negate(raw_input_contents=[bytes(4)] * 2), "INVALID_ARGUMENT", "one for each"), (negate(inputs=[X | {"contents": {"fp32_contents": [1, 2]}}]), "INVALID_ARGUMENT", "no input may"),
        (typed({"fp32_contents": [1]}), "INVALID_ARGUMENT", "1 values"), (typed({"fp64_contents": [1, 2]}), "INVALID_ARGUMENT", "go in fp32_contents"),
        (typed({"fp32_contents": [1, 2]}, datatype="FP16"), "INVALID_ARGUMENT", "go in raw_input_contents"),
        (typed({}, parameters={"shared_memory_region": {"string_param": "r"}}), "INVALID_ARGUMENT", "Shared memory"),
        (negate(parameters={"timeout": {"string_param": "1"}}), "INVALID_ARGUMENT", "'timeout'"),
        (negate(range(300_000)), "RESOURCE_EXHAUSTED", "--max-tensor-mb"), (negate(range(600_000)), "RESOURCE_EXHAUSTED", "--max-body-mb"), (bytes(5 << 20), "RESOURCE_EXHAUSTED", "larger than max"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_bad_request_gets_triton_s_status_and_the_cause(channel, body, status, words):
    answer = call(channel, body)
    assert (answer.code().name, words in answer.details()) == (status, True), answer.details()


def test_unknown_fields_and_any_order_are_read_as_protobuf_reads_them(channel):
    unknown = b"\x40\x81\x01" + b"\x49" + bytes(8) + b"\x55" + bytes(4) + b"\xa2\x06\x01x"
    first = ModelInferRequest(model_name="other", id="a", raw_input_contents=[np.float32([3, 4]).tobytes()])
    body = first.SerializeToString() + unknown + negate(id="b", raw_input_contents=[])
    response = ModelInferResponse.FromString(call(channel, body).result())
    assert (response.id, np.frombuffer(response.raw_output_contents[0], "f").tolist()) == ("b", [-3, -4])


def test_a_long_or_broken_detail_fits_in_a_trailer():
    detail = detail_of(GraphferryError(Code.INVALID_INPUT, "\ud800" + "😀" * 9000 + " Retry."))
    assert (detail[:2], detail[-8:], len(detail.encode()) * 3 < 8000) == ("?😀", "😀 Retry.", True)


def test_keys_the_log_and_the_metrics(guarded, channel):
    load, live = (METHOD.replace("ModelInfer", name) for name in ("RepositoryModelLoad", "ServerLive"))
    neg = service_pb2.RepositoryModelLoadRequest(model_name="neg").SerializeToString()
    before = guarded.metric("requests_total", route=METHOD, status="200")
    for path, body, headers, status in [
        (live, b"", {}, "OK"), (METHOD, negate(), {}, "UNAUTHENTICATED"), (METHOD, negate(), key("wrong"), "UNAUTHENTICATED"), (STREAM, negate(), {}, "UNAUTHENTICATED"),
        (METHOD, negate(), key(), "OK"), (load, neg, key(), "PERMISSION_DENIED"), (load, neg, key(FULL[0]), "OK"),
    ]:  # fmt: skip
        assert call(channel, body, path, headers).code().name == status
    assert guarded.metric("requests_total", route=METHOD, status="200") == before + 1
    trailers = call(channel, b"", headers=key() | {"x-request-id": "by-grpc"}).trailing_metadata()
    assert dict(trailers) == {"x-request-id": "by-grpc", "x-error-code": "model_not_found"}
    (line,) = eventually(lambda: [line for line in guarded.lines() if line.get("request_id") == "by-grpc"])
    assert line.items() >= {"path": METHOD, "status": 404, "code": "model_not_found", "client": "127.0.0.1"}.items()


def test_timeouts_overload_and_cancellation(guarded, channel):
    left = guarded.metric("requests_total", route=METHOD, status="499")
    endless = call(channel, count_to(FOREVER[0].item()))
    eventually(lambda: guarded.metric("workers_busy"))
    late = call(channel, count_to(5, parameters={"timeout": {"int64_param": 1}}))
    assert (late.code().name, "deadline passed" in late.details()) == ("UNAVAILABLE", True)
    assert call(channel, count_to(5), timeout=0.2).code().name == "DEADLINE_EXCEEDED"
    eventually(lambda: not guarded.metric("queue_requests"))
    waiting = [call(channel, count_to(5)) for _ in range(3)]
    (shed,) = eventually(lambda: [each for each in waiting if each.done()])
    assert (shed.code().name, "--max-queue" in shed.details()) == ("UNAVAILABLE", True)
    endless.cancel()
    assert [each.code().name for each in waiting if each is not shed] == ["OK", "OK"]
    assert guarded.metric("requests_total", route=METHOD, status="499") > left
    assert not guarded.metric("buffered_bytes")


def test_cancelling_a_stream_cancels_its_requests(guarded, channel):
    requests = SimpleQueue()
    stream = channel.stream_stream(STREAM)(iter(requests.get, None), metadata=[*key().items()])
    requests.put(count_to(FOREVER[0].item()))
    eventually(lambda: guarded.metric("workers_busy"))
    requests.put(count_to(5))
    eventually(lambda: guarded.metric("queue_requests"))
    stream.cancel()
    requests.put(None)
    eventually(lambda: not any(map(guarded.metric, ["workers_busy", "queue_requests", "buffered_bytes"])))


def test_a_stream_answers_in_order_and_outlives_errors(service, mlp):
    rows, answers = np.random.default_rng(0).random((300, 1, 4), "f"), SimpleQueue()
    with GrpcClient(service) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for number, x in enumerate(rows):
            model, inputs = "none" if number == 7 else "mlp", [client.input(mlp["inputs"][0]["name"], x)]
            client.async_stream_infer(model, inputs, request_id=str(number), enable_empty_final_response=True)
        results = [answers.get() for _ in rows]
    assert "no model 'none'" in str(results.pop(7))
    assert answers.empty()
    assert [each.get_response().id for each in results] == [str(n) for n in range(300) if n != 7]
    assert all(each.get_response().parameters["triton_final_response"].bool_param for each in results)
    got = np.concatenate([each.as_numpy(mlp["outputs"][0]["name"]) for each in results])
    np.testing.assert_allclose(got, service.outputs(mlp, [np.delete(rows[:, 0], 7, 0)])[0], atol=1e-5)


def test_a_stream_names_the_request_that_failed_or_ends_there_if_asked_to(channel):
    def stream(**headers):
        bodies = [negate(id="1", model_version="9"), b"\xff", negate(range(600_000), id="3"), negate(id="4")]
        method = channel.stream_stream(STREAM, None, ModelStreamInferResponse.FromString)
        return method(iter(bodies), metadata=[*(key() | headers).items()])

    answers = [(each.infer_response.id, bool(each.error_message)) for each in stream()]
    assert answers == [("1", True), ("", True), ("3", True), ("4", False)]
    assert stream(triton_grpc_error="true").code().name == "NOT_FOUND"


def test_a_stream_keeps_each_sequence_in_order(service):
    model = succeeded(service.convert(summing(x="chunk"), state={"sum": "next"}))["id"]

    def step(sequence, number):
        parameters = {"sequence_id": sequence, "sequence_start": {"bool_param": number == 1}, "sequence_end": {"bool_param": number == 6}}  # fmt: skip
        x = {"name": "chunk", "datatype": "FP32", "shape": [1, 2], "contents": {"fp32_contents": [number] * 2}}
        if number == 2:  # so large that another process decodes it, while later requests are ready to run
            x["parameters"] = {"padding": {"string_param": "p" * 300_000}}
        return ModelInferRequest(model_name=model, parameters=parameters, inputs=[x]).SerializeToString()

    ids = [{"int64_param": 7}, {"string_param": "7"}, {"uint64_param": 2**64 - 1}]
    with grpc.insecure_channel(service.grpc_address) as channel:
        stream = channel.stream_stream(STREAM, None, ModelStreamInferResponse.FromString)
        answers = [*stream(step(each, number) for number in range(1, 7) for each in ids)]
        ended = call(channel, step(ids[0], 7))
        assert (ended.code().name, dict(ended.trailing_metadata())["x-error-code"]) == ("INVALID_ARGUMENT", "sequence_lost")  # fmt: skip
    sums = [np.frombuffer(*each.infer_response.raw_output_contents, "f")[0] for each in answers]
    assert sums == [total for total in (1, 3, 6, 10, 15, 21) for _ in ids]


def test_a_sequence_belongs_to_its_key_on_either_transport(guarded):
    model, x = succeeded(guarded.convert(summing(x="chunk"), state={"sum": "next"}))["id"], np.ones((1, 2), "f")
    with GrpcClient(guarded) as by_grpc, HttpClient(guarded) as by_http:

        def step(client, text, **flags):
            return client.infer(model, [client.input("chunk", x)], sequence_id="own", headers=key(text), **flags).as_numpy("y")[0, 0]  # fmt: skip

        assert [step(by_grpc, INFER[0], sequence_start=True), step(by_http, INFER[0])] == [1, 2]
        with pytest.raises(InferenceServerException, match="no state"):
            step(by_grpc, INFER[1])
        assert step(by_grpc, INFER[0], sequence_end=True) == 3


def test_the_asyncio_client(service, mlp):
    x, name = np.ones((2, 4), "f"), mlp["inputs"][0]["name"]
    inputs = [tritonclient.grpc.aio.InferInput(name, [2, 4], "FP32").set_data_from_numpy(x)]

    async def requests():
        for model in ("none", "mlp"):
            yield {"model_name": model, "inputs": inputs}

    async def use():
        async with tritonclient.grpc.aio.InferenceServerClient(service.grpc_address) as client:
            config = (await client.get_model_config("mlp", as_json=True))["config"]
            assert config["input"] == [{"name": name, "data_type": "TYPE_FP32", "dims": ["4"]}]
            with pytest.raises(InferenceServerException, match=r"StatusCode\.NOT_FOUND"):
                await client.infer("none", inputs)
            (_, error), (streamed, _) = [each async for each in client.stream_infer(requests())]
            assert "no model" in str(error)
            return [streamed, *await asyncio.gather(*(client.infer("mlp", inputs) for _ in range(8)))]

    for result in asyncio.run(use()):
        np.testing.assert_allclose(result.as_numpy(mlp["outputs"][0]["name"]), service.outputs(mlp, [x])[0], atol=1e-5)
