import asyncio
import pickle
import socket
import zipfile
from base64 import b64encode
from types import SimpleNamespace

import httpx
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from tokenizers import Tokenizer

import graphferry
from app.cli import run
from engine.errors import Code
from graphferry._http import BlockingConnection
from graphferry.errors import from_problem
from tests.support.processing import encoder_file, photo, saved, states, tokenizer_file
from tests.support.service import succeeded

A, B = np.array([5, 7], np.float32), np.array([1, 2], np.float32)


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    def to_file(graph):
        path = tmp_path_factory.mktemp("onnx") / "net.onnx"
        onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 1]> {graph}'), path)
        return path

    return to_file


@pytest.fixture(scope="module")
def minus(client, write):
    """Its inputs have the names of a request's fields."""
    graph = "g (float[n] images, uint8[n] top_k) => (float[n] y, float[n] z) { b = Cast<to = 1>(top_k) y = Sub(images, b) z = Neg(b) }"
    return client.convert(write(graph), name="python-minus")


@pytest.fixture
def sent(monkeypatch):
    requests, send = [], httpx.Client.send
    monkeypatch.setattr(
        httpx.Client, "send", lambda self, each, **more: requests.append(each) or send(self, each, **more)
    )
    return requests


def test_tensors_travel_as_binary_however_they_are_given(client, minus, sent):
    strided, tracked = np.array([5, 0, 7, 0], ">f8")[::2], torch.tensor(A, requires_grad=True)
    for result in (
        client.infer("python-minus", A, B),
        client.infer("python-minus:1", strided, top_k=[1, 2]),
        client.infer(minus.id, {"top_k": torch.tensor([1, 2]), "images": tracked}),
        client.infer(minus, top_k=B, images=[5, 7]),
    ):
        assert (result["y"].tolist(), result["y"].dtype, result.model) == ([4, 5], np.float32, minus.id)
        result["y"] += 1
    assert list(client.infer(minus, A, B, outputs="z", timeout=5)) == ["z"]
    assert client.infer(minus, [], [])["y"].shape == (0,)
    posts = [request for request in sent if request.method == "POST"]
    assert ["inference-header-content-length" in request.headers for request in posts] == [True] * 6
    assert posts[0].content.endswith(A.tobytes() + b"\1\2")


@pytest.mark.parametrize(
    ("inputs", "named", "words"),
    [
        ((A, [1, 300]), {}, "300"),
        ((A, np.array([1, -1], np.int8)), {}, "-1"),
        ((A, B / 4), {}, "0.25"),
        (([1e300, 1], B), {}, r"1e\+?300"),
        (([[1], [1, 2]], B), {}, "images"),
        ((A,), {}, "'top_k' is missing"),
        ((A, B, B), {}, "too many"),
        ((A, B), {"images": A}, "twice"),
        ((A, B), {"other": A}, "no input named 'other'"),
        ((A, object()), {}, "cannot be an input"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(client, minus, inputs, named, words):
    with pytest.raises(graphferry.InvalidInputError, match=words):
        client.infer(minus, *inputs, **named)


def test_it_follows_a_name_to_its_next_version(client, service, write):
    graphs = [
        "g (float[n] a, float[n] b) => (float[n] y) { y = Sub(a, b) }",
        "g (float[n] b, float[n] a) => (float[n] y) { y = Sub(b, a) }",  # the old request would succeed, and be wrong
        "g (double[n] c, double[n] d) => (double[n] y) { y = Sub(c, d) }",
    ]
    ids = []
    for graph in graphs:
        ids.append(client.convert(write(graph), name="python-moving").id)
        result = client.infer("python-moving", A, B)
        assert (result["y"].tolist(), result.model) == ([4, 5], ids[-1])
    succeeded(service.client.patch("/models/python-moving", json={"default_version": 1}))
    assert client.infer("python-moving", A, B).model == ids[0]
    client.delete("python-moving")
    with pytest.raises(graphferry.NotFoundError) as raised:
        client.infer("python-moving", A, B)
    assert (raised.value.code, raised.value.status) == ("model_not_found", 404)


def test_what_binary_cannot_carry_goes_as_json(client, write):
    graph = """g (string[n] words, seq(float[m]) xs, optional(float[k]) maybe)
        => (string[n] twice, seq(float[m]) same, bool has, seq(map(int64, float)) scores) {
        twice = StringConcat(words, words) same = Identity(xs) has = OptionalHasElement(maybe)
        p = Constant<value = float[1, 2] {0.25, 0.75}>() scores = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(p) }"""
    model = client.convert(write(graph))
    xs = [np.array([np.nan, -np.inf, 0.1], np.float32), torch.ones(0)]
    result = client.infer(model, ["é", "b"], xs, None)
    assert (result["twice"].tolist(), result["has"], result["scores"]) == (["éé", "bb"], False, [{3: 0.25, 4: 0.75}])
    for got, expected in zip(result["same"], xs, strict=True):
        np.testing.assert_array_equal(got, np.asarray(expected), strict=True)
    assert client.infer(model, np.array(["a"]), xs, maybe=A)["has"]


def test_text_gives_a_row_for_each_and_labels(client, tmp_path):
    (tmp_path / "encoder.onnx").write_bytes(encoder_file())
    tokenizer = Tokenizer.from_str(tokenizer_file().decode())
    model = client.convert(tmp_path / "encoder.onnx", tokenizer=tokenizer, labels=["n", "e", "s", "w"])
    result = client.infer(model, text=["a fine film", "dull"], top_k=1)
    for text, got, top in zip(["a fine film", "dull"], result["states"], result.top, strict=True):
        np.testing.assert_allclose(got[0], states(text), atol=1e-6)
        assert [each["label"] for each in top] == ["nesw"[states(text).mean(0).argmax()]]


def test_a_transformers_tokenizer_gives_its_own_truncation_and_not_its_last_calls(client, write):
    backend = Tokenizer.from_str(tokenizer_file().decode())
    tokenizer = SimpleNamespace(backend_tokenizer=backend, model_max_length=4, truncation_side="left")
    model = client.convert(write("g (int64[b, t] x) => (int64[b, t] y) { y = Identity(x) }"), tokenizer=tokenizer)
    assert client.infer(model, text="the dog a fine film", truncate=True)["y"].tolist() == [[2, 5, 7, 3]]
    assert backend.truncation["max_length"] == 6


@pytest.mark.parametrize("options", [{"example_inputs": (A,)}, {"labels": {"cat", "dog"}}])
def test_an_option_that_cannot_be_sent_is_named(client, options):
    with pytest.raises(graphferry.RequestError, match=repr(*options)):
        client.convert(__file__, **options)


def test_an_image_is_read_alike_in_every_form(client, write, tmp_path):
    path = write("g (float[b, 3, 8, 8] images) => (float[b, 3, 8, 8] y) { y = Identity(images) }")
    model = client.convert(path, preprocessor={"size": 8})
    image = photo()
    image.getexif()[0x0112] = 6  # a phone's photo, turned by its orientation tag
    (tmp_path / "photo.png").write_bytes(content := saved(image, exif=image.getexif()))
    url = f"data:image/png;base64,{b64encode(content).decode()}"
    rows = client.infer(model, images=[tmp_path / "photo.png", str(tmp_path / "photo.png"), content, image, url])["y"]
    np.testing.assert_array_equal(rows, [rows[0]] * 5)
    assert not np.array_equal(client.infer(model, images=photo())["y"][0], rows[0])
    np.testing.assert_array_equal(client.infer(model, images=rows)["y"], rows)  # an array is the input of that name


def test_a_pil_image_is_not_clipped_on_its_way(client, write):
    path = write("g (float[b, 3, 8, 8] images) => (float[b, 3, 8, 8] y) { y = Identity(images) }")
    model, cmyk = client.convert(path, preprocessor={"size": 8}), photo().convert("CMYK")
    cmyk.getexif()[0x0112] = 6
    rows = client.infer(model, images=[cmyk, saved(photo().rotate(-90, expand=True))])["y"]
    with pytest.raises(graphferry.InvalidInputError, match="no known white"):
        client.infer(model, images=photo().convert("F"))
    np.testing.assert_array_equal(*rows)


def test_inputs_whose_names_differ_by_a_suffix_go_by_position(client, write):
    model = client.convert(write('g (float[n] x, float[n] "x.1") => (float[n] y) { y = Sub(x, "x.1") }'))
    np.testing.assert_array_equal(client.infer(model, A, B)["y"], A - B)


def test_a_triton_config_does_not_hide_the_model_s_own_names(client, write, service, tmp_path, sent):
    (tmp_path / "python-triton/1").mkdir(parents=True)
    write("g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }").rename(
        tmp_path / "python-triton/1/model.onnx"
    )
    config = 'backend: "onnxruntime" output [{name: "y" data_type: TYPE_FP32 dims: [-1]}]'
    (tmp_path / "python-triton/config.pbtxt").write_text(config)
    assert run(["convert", str(tmp_path), "--url", service.url]) == 0
    assert {name: array.tolist() for name, array in client.infer("python-triton", A).items()} == {
        "y": [-5, -7],
        "z": [5, 7],
    }
    assert "inference-header-content-length" in sent[-1].headers


def test_the_async_client_does_the_same(service, client, minus, write, tmp_path):
    async def main():
        async with graphferry.AsyncClient(service.url) as twin:
            model = await twin.convert(write("g (float[n] x) => (float[n] y) { y = Neg(x) }"))
            results = await asyncio.gather(*(twin.infer(model, A * n) for n in range(4)))
            assert [result["y"][0] for result in results] == [0, -5, -10, -15]
            await twin.save(minus, tmp_path / "async.onnx")
            with pytest.raises(graphferry.NotFoundError):
                await twin.save("python-missing", tmp_path / "missing.onnx")
            client.save(minus, tmp_path / "blocking.onnx")  # as in a notebook, whose event loop is running

    asyncio.run(main())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["async.onnx", "blocking.onnx"]
    assert (tmp_path / "async.onnx").read_bytes() == (tmp_path / "blocking.onnx").read_bytes()


def test_external_data_is_sent_and_is_saved_under_the_file_s_own_name(client, tmp_path, monkeypatch):
    weights = np.arange(1000, dtype=np.float32)
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]> g (float[1] x) => (float[1000] y) { y = Add(x, w) }')  # fmt: skip
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    np.testing.assert_array_equal(client.infer(client.convert(tmp_path / "model.onnx"), [1])["y"], weights + 1)

    async def past_2_gb(self, path, query, file):
        with zipfile.ZipFile(file, "w") as archive:
            for name in ("model.onnx", "model.onnx.data"):
                archive.write(tmp_path / name, name)
        return "application/zip"

    monkeypatch.setattr(BlockingConnection, "download", past_2_gb)
    path = client.save("large", tmp_path / "out/net.onnx")
    assert sorted(each.name for each in path.parent.iterdir()) == ["net.onnx", "net.onnx.data"]
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    np.testing.assert_array_equal(session.run(None, {"x": B[:1]})[0], weights + 1)


def test_loopback_goes_past_a_proxy_and_a_missing_server_is_named(service, minus, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv("http_proxy", url)
        monkeypatch.setenv("no_proxy", "")
        with graphferry.Client(service.url) as client:
            assert minus.id in [model.id for model in client.models()]
        with graphferry.Client(url) as client, pytest.raises(graphferry.UnreachableError, match="No server answers"):
            client.models()


@pytest.mark.parametrize("code", Code)
def test_each_code_has_a_class_that_survives_pickling(code):
    error = pickle.loads(pickle.dumps(from_problem({"code": code.value, "detail": "Why.", "status": 422})))
    assert isinstance(error, graphferry.RequestError | graphferry.ModelError | graphferry.ServerError)
    assert (error.code, error.detail, error.status) == (code, "Why.", 422)
