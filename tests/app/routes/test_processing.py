import base64
import json
import signal
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
from PIL import Image

from engine.store.checksums import damaged_upload_file
from engine.store.folder import ModelFolder
from tests.app.clients import INFER, bearer
from tests.support.onnx_models import parsed
from tests.support.processing import MAX_TOKENS, WORDS, encoder_file, photo, saved, states, tokenizer_file
from tests.support.service import children, decode, succeeded

LABELS = ["north", "east", "<b>south</b>", "wést"]
TEXTS = ["a fine film", "dull", "the dog the dog the dog a fine dull film", "dull"]
SQUARE = json.dumps({"size": 8, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.5})
COLOURS = parsed("(float[b, 3, 8, 8] x) => (float[b, 3, 1, 1] y) { y = GlobalAveragePool(x) }")


def convert(service, model, name, **fields):
    files = {field: (field, value) for field, value in {"model": model, **fields}.items() if isinstance(value, bytes)}
    data = {field: value for field, value in fields.items() if isinstance(value, str)}
    return service.client.post("/convert", files=files, data=data | {"name": name})


@pytest.fixture(scope="module")
def encoder(service):
    labels = "\ufeff" + "\r\n".join(LABELS) + "\r\n\r\n"
    return succeeded(
        convert(service, encoder_file(), "encoder", tokenizer=tokenizer_file(), pooling="mean", labels=labels.encode())
    )


@pytest.fixture(scope="module")
def colours(service):
    return succeeded(convert(service, COLOURS, "colours", preprocessor=SQUARE, labels="red\ngreen\nblue"))


@pytest.fixture
def infer(service, encoder, colours):
    return lambda model, **fields: service.client.post("/infer", content=json.dumps({"model": model, **fields}))


@pytest.fixture
def client(service, encoder):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="none", max_retries=0) as made:
        yield made


def unit(vector):
    return vector / np.linalg.norm(vector)


def softmax(row):
    return np.exp(row) / np.exp(row).sum()


def colour_means(image):
    pixels = np.asarray(image.resize((8, 8), Image.Resampling.BILINEAR)) / 255
    return ((pixels - [0.1, 0.2, 0.3]) / 0.5).mean((0, 1))


def test_the_description_has_the_models_own_limit_and_not_the_tokenizers(encoder, colours):
    expected = {
        "text": {"max_tokens": MAX_TOKENS},
        "pooling": "mean",
        "dimensions": 4,
        "labels": 4,
        "scores": "softmax",
    }
    assert encoder["processing"] == expected
    assert colours["processing"] == {"image": {"size": [8, 8]}, "labels": 3, "scores": "softmax"}


def test_texts_and_pairs_get_the_answers_of_unpadded_rows(infer):
    reply = succeeded(infer("encoder", text=[*TEXTS, ["the dog", "a film"]], top_k=2))
    means = np.array([each.mean(0) for each in (*map(states, TEXTS), states("the dog", "a film"))])
    np.testing.assert_allclose(decode(reply["outputs"]["logits"]), means, atol=1e-6)
    np.testing.assert_allclose(decode(reply["outputs"]["embedding"]), [*map(unit, means)], atol=1e-6)
    for row, top in zip(means, reply["top"], strict=True):
        best = np.argsort(-row)[:2]
        assert top == [
            {"label": LABELS[i], "index": i, "score": pytest.approx(softmax(row)[i], abs=1e-6)} for i in best
        ]


def test_outputs_for_each_token_keep_their_own_lengths(infer):
    reply = succeeded(infer("encoder", text=TEXTS[:2], outputs=["states"]))
    for tensor, text in zip(reply["outputs"]["states"], TEXTS, strict=False):
        np.testing.assert_allclose(decode(tensor), states(text)[None], atol=1e-6)
    assert "top" not in reply


def test_tensors_still_work_and_get_labels_every_time(infer):
    for word in [4, 5, 6] * 5:  # a repeated request is normally answered from a template
        reply = succeeded(infer("encoder", inputs={"input_ids": [[2, word, 3]], "token_type_ids": [[0, 0, 0]]}))
        assert reply["top"][0][0]["index"] == decode(reply["outputs"]["logits"]).argmax()
        assert (list(reply["outputs"]), len(reply["top"][0])) == (["states", "logits"], 4)


def test_long_text_is_refused_with_both_lengths_unless_it_may_be_cut(infer):
    refusal = infer("encoder", text=["dull", "dog " * 30])
    assert (refusal.status_code, refusal.json()["code"]) == (422, "invalid_input")
    assert "index 1 has 32 tokens, and the model takes at most 20" in refusal.json()["detail"]
    cut = succeeded(infer("encoder", text="dog " * 30, truncate=True))["outputs"]["logits"]
    np.testing.assert_allclose(decode(cut)[0], states("dog " * 18).mean(0), atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 3}])
def test_the_openai_client_gets_embeddings(client, options):
    reply = client.embeddings.create(model="encoder", input=TEXTS, **options)
    expected = [unit(states(text).mean(0)[: options.get("dimensions")]) for text in TEXTS]
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-6)
    assert ([each.index for each in reply.data], reply.model, reply.usage.total_tokens) == ([0, 1, 2, 3], "encoder", 23)


def test_more_texts_than_the_queue_holds_come_back_in_order(client):
    texts = [TEXTS[number % 3] for number in range(2048)]
    vectors = [
        each.embedding for each in client.embeddings.create(model="encoder", input=texts, user="x" * 300_000).data
    ]
    np.testing.assert_allclose(vectors, [unit(states(text).mean(0)) for text in texts], atol=1e-6)


def test_the_openai_client_lists_models_and_understands_errors(client, colours):
    assert "encoder" in (names := [model.id for model in client.models.list()]) and "colours" not in names
    assert client.models.retrieve("encoder:1").id == "encoder:1"
    for error, code, text, fields in (
        (openai.NotFoundError, "model_not_found", "no model", {"model": "absent"}),
        (openai.BadRequestError, "invalid_input", "'tokenizer' and 'pooling'", {"model": "colours"}),
        (openai.BadRequestError, "invalid_input", "array of tokens", {"input": [[1, 2]]}),
        (openai.BadRequestError, "bad_request", "this model's 4", {"dimensions": 5}),
    ):
        with pytest.raises(error, match=text) as raised:
            client.embeddings.create(**{"model": "encoder", "input": "a", **fields})
        assert raised.value.code == code


def test_images_as_base64_and_as_files_agree_with_pillow(service, infer):
    images = [photo(), photo(400, 300)]
    files = [*map(saved, images)]
    texts = [base64.encodebytes(files[0]).decode(), f"data:image/png;base64,{base64.b64encode(files[1]).decode()}"]
    form = service.client.post(
        "/infer", data={"model": "colours", "top_k": "1"}, files=[("image", each) for each in files]
    )
    for reply in map(succeeded, (infer("colours", images=texts, top_k=1), form)):
        expected = np.array([*map(colour_means, images)])
        np.testing.assert_allclose(decode(reply["outputs"]["y"])[..., 0, 0], expected, atol=1e-5)
        assert [[each["label"] for each in row] for row in reply["top"]] == [["red"], ["red"]]


def test_one_step_takes_an_image_and_stores_what_convert_would(service, colours):
    files = {"model": COLOURS, "image": saved(photo())}
    reply = service.client.post("/infer", data={"preprocessor": SQUARE, "labels": "red\ngreen\nblue"}, files=files)
    assert (succeeded(reply)["model"], reply.json()["top"][0][0]["label"]) == (colours["id"], "red")


@pytest.mark.parametrize(
    ("model", "fields", "status", "text"),
    [
        ("colours", {"images": "https://example.invalid/cat.jpg"}, 422, "is a URL, and the server fetches none"),
        ("colours", {"images": ["cat.jpg"]}, 422, "is not base64"),
        ("colours", {"images": [[1, 2]]}, 422, "Pixels go in 'inputs'"),
        (
            "colours",
            {"images": base64.b64encode(saved(Image.new("1", (9000, 9000)))).decode()},
            413,
            "9000 x 9000 pixels",
        ),
        ("colours", {"text": "a"}, 422, "has no tokenizer. It takes images"),
        ("colours", {"inputs": base64.b64encode(saved(photo())).decode()}, 422, "That is an image in base64"),
        ("encoder", {"images": "AAAA"}, 422, "has no preprocessor. It takes text"),
        ("encoder", {"text": []}, 422, "empty list"),
        ("encoder", {"text": [["a", "b", "c"]]}, 422, "a list of pairs"),
        ("encoder", {"text": "\ud83d"}, 422, "surrogate"),
        ("encoder", {"text": ["a"] * 2049}, 413, "the limit is 2048"),
        ("encoder", {"text": "a", "inputs": {}}, 400, "may take the place of 'inputs'"),
        ("encoder", {"text": "a", "top_k": 0}, 400, "'top_k' must be"),
        ("encoder", {"text": "a", "truncate": "no"}, 400, "'truncate' must be"),
        ("encoder", {"text": "a", "timeout": 1e-9}, 504, "deadline"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_request_says_why(infer, model, fields, status, text):
    reply = infer(model, **fields)
    assert reply.status_code == status and text in reply.json()["detail"], reply.text


def test_processors_are_confined_and_replaced(service, infer):
    succeeded(infer("encoder", text="a"))
    processes = children(service, "engine.processing.process")
    assert processes and all("Seccomp:\t2" in Path(f"/proc/{each.pid}/status").read_text() for each in processes)
    for each in processes:
        each.send_signal(signal.SIGKILL)
    for each in processes:
        each.wait(10)
    succeeded(infer("encoder", text="a"))


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"pooling": "mean"}, "Send 'tokenizer' or 'preprocessor' with it"),
        ({"pooling": "max", "preprocessor": "imagenet"}, "'pooling' must be mean, cls, last or model"),
        ({"preprocessor": "imagenet"}, "gives images as [1, 3, 224, 224]"),
    ],
)
def test_convert_refuses_what_does_not_fit(service, fields, text):
    reply = convert(service, COLOURS, "misfit", **fields)
    assert reply.status_code == 400 and text in reply.json()["detail"], reply.text


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (saved(photo(400, 300), "JPEG"), "is a JPEG image, and not a tensor. To run a model on images"),
        (b"A fine film, I thought.\n", "is text, and not a tensor"),
        (b"1,2,3\n4,5,6\n", "A CSV or TSV file gives one input of rank 2"),
    ],
    ids=["photo", "text", "table"],
)
def test_a_file_in_place_of_a_tensor_is_named(service, mlp, content, text):
    assert text in service.client.post("/infer", data={"model": "mlp"}, files={"inputs": content}).json()["detail"]


def test_a_file_in_place_of_the_body_is_named(service, mlp):
    assert "is a CSV file" in service.client.post("/infer", content=b"1,2\n3,4\n").text
    assert "is a JPEG image" in service.client.post("/v2/models/mlp/infer", content=saved(photo(400, 300), "JPEG")).text


def test_a_table_is_an_input(service, mlp):
    reply = service.client.post("/infer", data={"model": "mlp"}, files={"inputs": b"a,b,c,d\n1,2,3,4\n5,6,7,8.5\n"})
    (expected,) = service.outputs(mlp, [np.array([[1, 2, 3, 4], [5, 6, 7, 8.5]], np.float32)])
    np.testing.assert_array_equal(decode(*succeeded(reply)["outputs"].values()), expected)


def test_damage_to_the_files_is_repaired(service):
    upload = partial(convert, service, encoder_file(), "mended", tokenizer=tokenizer_file(), pooling="cls")
    arguments = service.process.args
    root, model_id = Path(arguments[arguments.index("--data-dir") + 1]), succeeded(upload())["id"]
    folder = ModelFolder(root / "models" / model_id)
    before = succeeded(service.client.post("/infer", json={"model": "mended", "text": "a dog"}))
    (folder.build(1) / "tokenizer.json").write_bytes(tokenizer_file(WORDS[::-1]))
    assert succeeded(service.client.post("/infer", json={"model": "mended", "text": "a dog"})) == before
    assert folder.builds() == [1, 2]
    folder.processing_file("tokenizer").write_bytes(b"{}")
    assert damaged_upload_file(folder) == "tokenizer"
    succeeded(upload())
    assert damaged_upload_file(folder) is None


def test_extra_frontends_and_infer_only_keys_get_embeddings(guarded):
    succeeded(convert(guarded, COLOURS, "keyed", preprocessor=SQUARE, pooling="model"))
    body = {"model": "keyed", "images": base64.b64encode(saved(photo())).decode()}
    for _ in range(2):  # new connections go to the frontends in turn
        reply = httpx.post(f"{guarded.url}/infer", json=body, headers=bearer(INFER[0]), trust_env=False)
        np.testing.assert_allclose(
            decode(succeeded(reply)["outputs"]["embedding"])[0], unit(colour_means(photo())), atol=1e-5
        )
    guarded.client.delete("/models/keyed")
    with openai.OpenAI(base_url=f"{guarded.url}/v1", api_key=INFER[0]) as client:
        assert client.models.list().data == []
        with pytest.raises(openai.NotFoundError):
            client.embeddings.create(model="keyed", input="a")
        with pytest.raises(openai.AuthenticationError, match="not one of this server's"):
            client.with_options(api_key="wrong").embeddings.create(model="keyed", input="a")
