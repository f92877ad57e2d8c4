"""A client written for Triton, against a repository that graphferry has taken over or written."""

import zipfile
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from onnx import helper
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import InferenceServerException

from tests.app.cli.test_folders import lay_out
from tests.app.triton_clients import CLIENTS, HttpClient
from tests.support.models import from_source, one_node, onnx_file, port
from tests.support.service import serving, succeeded

X = np.float32([[1, 5, 3], [4, -1, 0]])
PLAIN = 'max_batch_size: 4 input { name: "x" data_type: TYPE_FP32 dims: 3 } output { name: "y" data_type: TYPE_FP32 dims: 3 }'


def adding(number):
    return one_node("Add", "float32", ["repository", 3], np.float32(number))


@pytest.fixture
def client(service):
    with HttpClient(service) as connected:
        yield connected


def ask(client, name, inputs, version="", classes=None):
    wanted = [client.output(output, classes=count) for output, count in (classes or {}).items()]
    result = client.infer(name, [client.input(*each) for each in inputs.items()], version, wanted or None)
    arrays = {each["name"]: result.as_numpy(each["name"]) for each in client.response(result)["outputs"]}
    return {name: (array.astype(str) if classes else array).tolist() for name, array in arrays.items()}


def load_as_triton_does(folder, version):
    """Parses the config with Triton's own schema, and makes the checks of its ONNX Runtime back end."""
    config = text_format.Parse(Path(folder, "config.pbtxt").read_text(), ModelConfig())
    onnx.checker.check_model(path := f"{folder}/{version}/model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert (config.platform, len(config.input)) == ("onnxruntime_onnx", len(session.get_inputs()))
    for entries, ports in ((config.input, session.get_inputs()), (config.output, session.get_outputs())):
        shapes = {p.name: [n if isinstance(n, int) else -1 for n in p.shape] for p in ports if p.type.startswith("tensor")}  # fmt: skip
        for entry in entries:
            assert entry.dims
            dims = entry.reshape.shape if entry.HasField("reshape") else entry.dims
            assert (shapes[entry.name] or [1]) == [-1] * (config.max_batch_size > 0) + [*dims]
    return config, session


def test_versions_keep_their_numbers_and_their_policy(graphferry, client, service):
    def publish(policy, *flags):
        lay_out("repository", {"adder/config.pbtxt": f"{PLAIN} {policy}"})
        return graphferry("convert", "repository", *flags)

    def served():
        versions = ["", *client.get_model_metadata("adder")["versions"]]
        return {version: ask(client, "adder", {"x": 0 * X}, version)["y"][0][0] for version in versions}

    lay_out("repository", {f"adder/{folder}/model.onnx": adding(int(folder)) for folder in ("2", "3", "7", "09")})
    assert (publish("").code, served()) == (0, {"": 7, "7": 7})
    with pytest.raises(InferenceServerException, match="no model"):
        ask(client, "adder", {"x": X}, "2")
    assert (publish("version_policy { all {} }").code, served()) == (0, {"": 7, "2": 2, "3": 3, "7": 7})
    assert graphferry("models", "--pin", "adder:2").code == 0
    assert (publish("version_policy: { all: {} }").code, served()[""]) == (0, 2)
    assert "adder:2 (pinned)" in graphferry("models").out
    assert (publish("version_policy { latest { num_versions: 2 } }").code, served()) == (0, {"": 7, "3": 3, "7": 7})
    assert publish("version_policy { specific { versions: [2, 3] } }", "-o", "out").code == 0
    assert served() == {"": 3, "2": 2, "3": 3}
    assert load_as_triton_does("out/adder", 7)[0].version_policy.specific.versions == [2, 3]

    lay_out("repository", {"adder/2/model.onnx": adding(7)})
    ran = publish("version_policy { all {} }", "--json")
    assert (ran.code, {result["error"]["code"] for result in ran.json["results"]}) == (1, {"version_conflict"})
    lay_out("repository", {"adder/2/model.onnx": adding(2), "adder/8/notes.txt": ""})
    assert publish("version_policy { all {} }").code == 1
    assert served() == {"": 3, "2": 2, "3": 3}
    assert "importing" not in graphferry("models").out


def test_the_config_s_names_shapes_and_labels_hold_here_and_in_the_written_model(graphferry, client, service):
    lay_out("repository", {
        "scorer/config.pbtxt": """
            backend: "pytorch" max_batch_size: 8 dynamic_batching { preferred_batch_size: [4, 8] }
            input [{ name: "mask" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } },
                   { name: "image" data_type: TYPE_FP32 dims: [1, -1] reshape { shape: [-1] } format: FORMAT_NONE }]
            output [{ name: "OUTPUT__1" data_type: TYPE_FP32 dims: [1] reshape {} },
                    { name: "OUTPUT__0" data_type: TYPE_FP32 dims: [3, 1] reshape { shape: 3 } label_filename: "labels.txt" }]""",
        "scorer/labels.txt": "cat\n\n",
        "scorer/1/model.pt": from_source("return d['image'] * d['mask'][:, None], d['image'].sum(1), -d['mask']", "d: Dict[str, Tensor]"),
    })  # fmt: skip
    ran = graphferry("convert", "repository", "-o", "out")
    assert ran.code == 0, ran.out
    inputs = {"image": X[:, None], "mask": np.float32([[1], [2]])}
    expected = {"OUTPUT__1": [[9], [3]], "OUTPUT__0": [[[1], [5], [3]], [[8], [-2], [0]]]}
    for connect in CLIENTS:
        with connect(service) as each:
            assert [ask(each, "scorer", inputs) for _ in range(6)] == [expected] * 6
            assert ask(each, "scorer", inputs, classes={"OUTPUT__0": 2})["OUTPUT__0"] == [
                ["5.000000:1", "3.000000:2"], ["8.000000:0:cat", "0.000000:2"],
            ]  # fmt: skip
            assert [(t["name"], t["shape"]) for t in each.get_model_metadata("scorer")["inputs"]] == [
                ("mask", [-1, 1]), ("image", [-1, 1, -1]),
            ]  # fmt: skip
            described = each.get_model_config("scorer")
            assert (described["max_batch_size"], described["output"][1]["dims"]) == (8, [3, 1])
            with pytest.raises(InferenceServerException, match="does not fit the reshape"):
                ask(each, "scorer", inputs | {"image": X[:, None, :2].copy()})

    config, session = load_as_triton_does("out/scorer", 1)
    assert (config.dynamic_batching.preferred_batch_size, config.output[1].label_filename) == ([4, 8], "labels.txt")
    assert Path("out/scorer/labels.txt").read_text() == "cat\n\n"
    assert session.run(["OUTPUT__1"], {"image": X, "mask": np.float32([1, 2])})[0].tolist() == [9, 3]
    Path("out/scorer").rename("out/scorer-again")
    assert graphferry("convert", "out").code == 0
    assert ask(client, "scorer-again", inputs) == expected


def test_a_tuple_s_outputs_go_in_the_config_s_order_whatever_their_names(graphferry, client):
    outputs = " ".join(f'output {{ name: "{name}" data_type: TYPE_FP32 dims: [2, 3] }}' for name in ("output_1", "output_0"))  # fmt: skip
    lay_out("repository", {
        "pair/config.pbtxt": f'input {{ name: "INPUT__0" data_type: TYPE_FP32 dims: [2, 3] }} {outputs}',
        "pair/1/model.pt": from_source("return x + 1, -x if shift is None else shift - x", "x, shift: Optional[Tensor] = None"),
    })  # fmt: skip
    ran = graphferry("convert", "repository", "-o", "out")
    assert ran.code == 0, ran.out
    expected = {"output_1": (X + 1).tolist(), "output_0": (-X).tolist()}
    assert ask(client, "pair", {"INPUT__0": X}) == expected
    assert ask(client, "pair", {"INPUT__0": X}, classes={"output_1": 2}) == {"output_1": ["6.000000:1", "5.000000:3"]}
    results = load_as_triton_does("out/pair", 1)[1].run([*expected], {"INPUT__0": X})
    assert [each.tolist() for each in results] == [*expected.values()]


def test_a_model_that_batches_has_a_winner_in_each_row_of_a_rank_1_output(client, service):
    node = helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    file = onnx_file([node], [port("x", "float32", ["n", 3])], [port("y", "float32", ["n"])], axes=[1])
    succeeded(service.convert(file, name="row-sums"))
    for batching in (True, False):
        succeeded(service.client.patch("/models/row-sums", json={"batching": batching}))
        assert ask(client, "row-sums", {"x": X}, classes={"y": 1}) == {"y": [["9.000000:0"], ["3.000000:0"]]}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (PLAIN + " sequence_batching { iterative_sequence: true }", "sequence_batching.iterative_sequence"),
        (
            PLAIN
            + ' sequence_batching { state { input_name: "h" output_name: "g" initial_state { data_file: "h" } } }',
            "data_file",
        ),
        (PLAIN + ' batch_input [{ kind: BATCH_ELEMENT_COUNT target_name: "n" }]', "batch_input"),
        (PLAIN + " model_transaction_policy { decoupled: True }", "decoupled"),
        (PLAIN + ' cc_model_filenames { key: "8.0" value: "other.onnx" }', "cc_model_filenames"),
        (PLAIN + " version_polcy { all {} }", "version_polcy"),
        (PLAIN + " version_policy { specific { versions: 5 } }", "serves none"),
        (PLAIN.replace("dims: 3", "dims: 3 is_shape_tensor: true"), "is_shape_tensor"),
        (PLAIN.replace("dims: 3", 'dims: 3 label_filename: "../../secret.txt"'), "label_filename"),
        (PLAIN.replace("dims: 3", "dims: 4 reshape { shape: 3 }"), "reshape"),
        (PLAIN.replace("FP32", "FP64"), "data_type"),
        (PLAIN.replace('"y"', '"z"'), "'z'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(graphferry, service, config, cause):
    lay_out(".", {"repository/refused/config.pbtxt": config, "repository/refused/1/model.onnx": adding(2), "secret.txt": ""})  # fmt: skip
    ran = graphferry("convert", "repository", "--json")
    assert (ran.code, cause in ran.json["results"][0]["reason"]) == (1, True)
    assert service.client.get("/models/refused").status_code == 404


def test_serve_takes_over_a_repository_and_every_frontend_follows_a_pin(tmp_path):
    lay_out(tmp_path, {f"repository/adder/{n}/model.onnx": adding(n) for n in (2, 3, 7)})
    lay_out(tmp_path, {"repository/adder/config.pbtxt": PLAIN + " version_policy { specific { versions: [2, 3] } }"})
    flags = (str(tmp_path / "repository"), "--device", "cpu", "--workers", "1", "--fronts", "2")
    with serving(*flags, data_dir=tmp_path / "data") as server, ExitStack() as stack:
        clients = [stack.enter_context(HttpClient(server)) for _ in "abcd"]
        for version, expected in ((None, 3), (2, 2), (None, 3)):
            succeeded(server.client.patch("/models/adder", json={"default_version": version}))
            assert {ask(each, "adder", {"x": 0 * X})["y"][0][0] for each in clients * 5} == {expected}
        index = clients[0].get_model_repository_index()
        assert [(entry["name"], entry["version"]) for entry in index] == [("adder", "2"), ("adder", "3")]


def test_serve_does_not_let_a_stored_version_answer_for_one_that_failed(graphferry, service, monkeypatch):
    monkeypatch.setattr("app.cli.connecting.embedded_server", lambda *_: nullcontext((service.url, None)))
    monkeypatch.setattr("app.server.serve", lambda *_, **__: pytest.fail("it started"))
    lay_out("repository", {"outdated/1/model.onnx": adding(2), "current/1/model.onnx": adding(3)})
    assert graphferry("convert", "repository").code == 0
    lay_out("repository", {"outdated/1/model.onnx": adding(7)})
    ran = graphferry("serve", "repository")
    assert (ran.code, "version_conflict" in ran.err) == (1, True)
    lay_out("repository", {"outdated/2/model.onnx": "cut"})
    ran = graphferry("serve", "repository")
    assert (ran.code, "would answer in its place" in ran.err) == (1, True)


def test_versions_that_an_earlier_release_renumbered_are_refused_until_the_name_is_deleted(graphferry, client, service):
    for number in (2, 3, 7):
        succeeded(service.convert(adding(number), name="renumbered"))
        lay_out("repository", {f"renumbered/{number}/model.onnx": adding(number)})
    ran = graphferry("convert", "repository")
    assert (ran.code, "version_conflict" in ran.out) == (1, True)
    assert graphferry("models", "--delete", "renumbered").code == 0
    lay_out("repository", {"renumbered/config.pbtxt": "version_policy { all {} }"})
    assert graphferry("convert", "repository").code == 0
    assert ask(client, "renumbered", {"x": 0 * X}, "2")["y"][0][0] == 2


def test_a_large_model_s_weights_are_written_beside_its_graph(graphferry, monkeypatch):
    @contextmanager
    def as_zip(*_):
        model = onnx.load_from_string(adding(2))
        onnx.save(model, "model.onnx", save_as_external_data=True, location="model.onnx.data", size_threshold=0)
        with zipfile.ZipFile("large.zip", "w") as archive:
            for name in ("model.onnx", "model.onnx.data"):
                archive.write(name)
        yield "application/zip", iter([Path("large.zip").read_bytes()])

    monkeypatch.setattr("app.cli.client.Client.download", as_zip)
    lay_out("repository", {"large/1/model.onnx": adding(2)})
    assert graphferry("convert", "repository", "-o", "out").code == 0
    assert load_as_triton_does("out/large", 1)[1].run(None, {"x": X})[0].tolist() == (X + 2).tolist()
