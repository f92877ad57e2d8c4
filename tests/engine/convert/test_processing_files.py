import io
import json
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

from engine.convert.formats.unpack import unpacked
from engine.convert.pipeline import convert_unpacked
from engine.convert.processing.files import ProcessingFiles
from engine.convert.processing.outputs import read_labels
from engine.convert.processing.tokenizer import roles_of
from engine.errors import GraphferryError
from engine.options import Declared, Options
from engine.processing.plan import Processing
from engine.processing.text import load_tokenizer, tokenise
from engine.store.folder import ModelFolder
from engine.tensors.ports import TensorSpec
from tests.support.onnx_models import parsed, run, with_weights
from tests.support.processing import TABLES, WORDS, encoder_file, tokenizer_file

FIXED_WITH_MASK = with_weights(
    """(int32[1, 16] x, float[1, 16] mask) => (float[1, 16, 4] each, float[1, 1, 4] sum) {
        each = Gather(words, x)
        sum = MatMul(mask, each)
    }""",
    words=TABLES["words"],
)
FIXED_WITHOUT_MASK = with_weights(
    "(int64[1, 16] x) => (float[1, 4] y) { each = Gather(words, x)  y = ReduceSum<keepdims=0>(each, axes) }",
    words=TABLES["words"],
    axes=[1],
)


@pytest.fixture
def fit(tmp_path):
    def call(model, options=None, **files):
        folder, options = ModelFolder(tmp_path), Options(**options or {})
        for name, content in {"source": model, **files}.items():
            (tmp_path / name).write_bytes(content)
        with unpacked(folder.source) as file:
            make = partial(convert_unpacked, file, options)
            call.converted, _ = ProcessingFiles(folder, files, options).convert(file, make, [])
        return Processing.from_json(call.converted.description["processing"])

    return call


@pytest.mark.parametrize(("method", "pick"), [("mean", lambda rows: rows.mean(0)), ("cls", lambda rows: rows[0]), ("last", lambda rows: rows[-1])])  # fmt: skip
def test_a_fixed_length_is_padded_and_pooled_over_the_real_tokens(fit, method, pick):
    plan, ids = fit(FIXED_WITH_MASK, {"pooling": method}, tokenizer=tokenizer_file()), np.array([2, 5, 3])
    specs = [*map(TensorSpec.from_json, fit.converted.description["inputs"])]
    outputs, expected = run(fit.converted, **plan.text.feed(specs, ids, ids * 0)), pick(TABLES["words"][ids])
    np.testing.assert_allclose(outputs["sum"][0, 0], TABLES["words"][ids].sum(0), atol=1e-6)
    vector = plan.pooling.embed(outputs[plan.pooling.output][0], plan.text.real_tokens(3))
    np.testing.assert_allclose(vector, expected / np.linalg.norm(expected), atol=1e-6)
    assert plan.text.max_tokens == 16


def test_padding_that_changes_answers_is_refused_unless_the_tokenizer_asks_for_it(fit):
    with pytest.raises(GraphferryError, match="padding changes this model's answers"):
        fit(FIXED_WITHOUT_MASK, tokenizer=tokenizer_file())
    plan = fit(FIXED_WITHOUT_MASK, {"pooling": "model"}, tokenizer=tokenizer_file(padding=16))
    assert (plan.text.fixed_length, plan.pooling.dimensions) == (16, 4)


@pytest.mark.parametrize(
    ("options", "files", "text"),
    [
        ({}, {"tokenizer": tokenizer_file([*WORDS, "cat"])}, "vocabulary of 11 tokens, but the model has one of 10"),
        ({}, {"tokenizer": b'{"do_lower_case": true}'}, "has no 'model'"),
        ({}, {"tokenizer": b"[PAD]\n[UNK]\n"}, "must be a tokenizer.json"),
        ({"max_tokens": 21}, {"tokenizer": tokenizer_file()}, "takes at most 20"),
        ({}, {"tokenizer": tokenizer_file(), "labels": b"a\nb\nc"}, "has 3 labels, but no output has 3 scores"),
        ({}, {"tokenizer": tokenizer_file(), "labels": b"a\n" * 11}, "Labels for each token"),
        ({}, {"preprocessor": b"imagenet"}, "gives one input"),
    ],
    ids=range(7),
)
def test_a_file_that_does_not_fit_is_refused(fit, options, files, text):
    with pytest.raises(GraphferryError, match=text):
        fit(encoder_file(), options, **files)


def test_positions_are_refused_where_they_may_not_count_from_0(fit):
    model = parsed("(int64[b, t] ids, int64[b, t] position_ids) => (int64[b, t] y) { y = Add(ids, position_ids) }")
    assert fit(model, tokenizer=tokenizer_file()).text.roles["position_ids"] == "positions"
    with pytest.raises(GraphferryError, match=r"'position_ids'.* from 2"):
        fit(model, tokenizer=tokenizer_file(["[UNK]", "<pad>", *WORDS[2:]]))


@pytest.mark.parametrize("table", ["words", "token_type_embeddings"])
def test_a_pair_is_refused_if_the_export_left_its_token_types_out(fit, table):
    graph = f"(int64[b, t] ids) => (float[b, t, 4] y) {{ y = Gather({table}, ids) }}"
    plan = fit(with_weights(graph, **{table: TABLES["words"]}), tokenizer=tokenizer_file()).text
    encode = partial(tokenise, load_tokenizer(tokenizer_file()), plan, what="It", truncate=False)
    assert encode(["a"])[0].tolist() == [2, 4, 3]
    with nullcontext() if table == "words" else pytest.raises(GraphferryError, match="input token_type_ids"):
        assert encode(["a", "dog"])[0].tolist() == [2, 4, 3, 9, 3]


def test_inputs_are_told_apart_by_name_and_never_guessed():
    names = [("token_type_ids:0", False), ("x", False), ("batch.attention_mask", True), ("past", True)]
    assert roles_of(names) == {"token_type_ids:0": "types", "x": "ids", "batch.attention_mask": "mask"}
    with pytest.raises(GraphferryError, match="what to give the input 'padding_mask'"):
        roles_of([("ids", False), ("padding_mask", False)])


@pytest.mark.parametrize(("shape", "layout"), [("b, 8, 8, 3", (3, True)), ("1, 1, h, w", (1, False))])
def test_images_take_the_layout_of_the_input(fit, shape, layout):
    model = parsed(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}")
    image = fit(model, preprocessor=b'{"size": 8}').image
    assert (image.channels, image.channels_last) == layout


@pytest.mark.parametrize(
    ("operator", "count", "problem", "expected"),
    [
        ("Identity", 2, None, [0.880797, 0.119203]),
        ("Identity", 1, None, [0.731059]),
        ("Identity", 2, "multi_label_classification", [0.731059, 0.268941]),
        ("Identity", 2, "regression", [1, -1]),
        ("Softmax", 2, None, [0.880797, 0.119203]),
        ("LogSoftmax", 2, None, [0.880797, 0.119203]),
        ("Sigmoid", 2, "multi_label_classification", [0.731059, 0.268941]),
    ],
)
def test_scores_are_squashed_exactly_once(fit, operator, count, problem, expected):
    config = json.dumps({"id2label": dict(enumerate("ab"[:count])), "problem_type": problem}).encode()
    labels = fit(
        parsed(f"(float[b, {count}] x) => (float[b, {count}] y) {{ y = {operator}(x) }}"), labels=config
    ).labels
    (top,) = labels.top(run(fit.converted, x=np.array([[1, -1][:count]], np.float32))["y"], 5)
    assert [each["score"] for each in top] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(GraphferryError, match="scores in each row"):
        labels.top(np.zeros((1, count, 2, 2)), 5)


def test_a_column_of_a_softmax_gets_no_sigmoid(fit):
    graph = "(float[b, 2] x) => (float[b, 1] y) { p = Softmax(x)  y = Gather<axis=1>(p, column) }"
    assert fit(with_weights(graph, column=[1]), labels=b"spam").labels.scores == "none"


@pytest.mark.parametrize(
    ("content", "text"),
    [(b"a\n\nb", "no label in line 2"), (b"\xe9t\xe9\n", "not in UTF-8"), (b"{}", "no id2label"), (b'{"id2label": {"1": "a"}}', "the index 0")],
)  # fmt: skip
def test_faulty_labels_say_where(content, text):
    with pytest.raises(GraphferryError, match=text):
        read_labels(content)


class Scripted(torch.nn.Module):
    """It refuses random ids."""

    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(len(WORDS), 2)

    def forward(self, input_ids, attention_mask):
        if not bool((input_ids[:, 0] == 2).all()):
            raise ValueError("The text must start with [CLS].")
        return (self.words(input_ids) * attention_mask[:, :, None]).sum(1).sigmoid()


@pytest.mark.parametrize("runtime", [None, "torch"])
def test_a_tokenizer_gives_a_scripted_model_its_example(fit, runtime):
    torch.jit.save(torch.jit.script(Scripted()), file := io.BytesIO())
    options = {"runtime": runtime, "signature": (Declared(None, "int64", ("b", "t")),) * 2}  # no search for shapes
    plan = fit(file.getvalue(), options, tokenizer=tokenizer_file(), labels=b"a\nb")
    assert (plan.text.roles, plan.labels.scores) == ({"input_ids": "ids", "attention_mask": "mask"}, "none")
    assert plan.text.max_tokens == 6  # the tokenizer's, since the model has no limit


class Head(torch.nn.Module):
    def forward(self, x):
        return x * 0.5, x.sigmoid()


class InDict(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = Head()

    def forward(self, x):
        small, squashed = self.head(x)
        return {"features": torch.cat([small, x], 1), "scores": squashed}


class BesideItsSigmoid(InDict):
    """Its logits are as small as probabilities."""

    def forward(self, x):
        small, squashed = self.head(x.abs().tanh())
        return small, squashed


class InBranches(torch.nn.Module):
    def forward(self, x):
        return (x.sigmoid() if bool(x.sum() > 0) else (2 * x).sigmoid()), x.sum()


@pytest.mark.parametrize(
    ("model", "runtime", "scores"),
    [(InDict, "torch", "none"), (BesideItsSigmoid, "torch", "softmax"), (InBranches, "torch", "none"), (InBranches, None, "none")],
)  # fmt: skip
def test_a_sigmoid_is_found_among_several_outputs_and_in_branches(fit, model, runtime, scores):
    torch.jit.save(torch.jit.script(model()), file := io.BytesIO())
    options = {"runtime": runtime, "signature": (Declared(None, "float32", ("b", 2)),)}
    assert fit(file.getvalue(), options, labels=b"a\nb").labels.scores == scores


@pytest.mark.parametrize("hidden", [0, 1])
@pytest.mark.parametrize("length", ["t", 16])
@pytest.mark.parametrize("fill", [-1e9, -np.inf])
def test_a_mask_is_given_the_way_round_that_the_model_takes_it(fit, hidden, length, fill):
    graph = f"""(int64[1, {length}] ids, int64[1, {length}] mask) => (float[1, {length}, 4] y) {{
        x = Gather(words, ids)
        keys = Transpose<perm=[0, 2, 1]>(x)
        scores = MatMul(x, keys)
        is_hidden = Equal(mask, hidden)
        masked = Where(is_hidden, fill, scores)
        weights = Softmax(masked)
        y = MatMul(weights, x)
    }}"""
    file = with_weights(graph, words=TABLES["words"], hidden=np.array(hidden), fill=np.array(fill, np.float32))
    plan, ids = fit(file, tokenizer=tokenizer_file()).text, np.array([2, 5, 6, 3])
    specs = [*map(TensorSpec.from_json, fit.converted.description["inputs"])]
    x = torch.from_numpy(TABLES["words"][ids])
    got = run(fit.converted, **plan.feed(specs, ids, ids * 0))["y"][0, :4]
    np.testing.assert_allclose(got, (x @ x.T).softmax(1) @ x, atol=1e-5)


@pytest.mark.parametrize("real", [0, 1])
def test_so_is_one_that_the_model_only_counts(fit, real):
    graph = """(int64[1, t] ids, int64[1, t] mask) => (float[1, 1, 4] y) {
        is_real = Equal(mask, real)
        ones = Cast<to=7>(is_real)
        length = ReduceSum<keepdims=0>(ones, one)
        text = Slice(ids, zero, length, one)
        x = Gather(words, text)
        y = ReduceSum(x, one)
    }"""
    file = with_weights(graph, words=TABLES["words"], real=np.array(real), zero=[0], one=[1])
    plan, ids = fit(file, tokenizer=tokenizer_file()).text, np.array([2, 5, 6, 3])
    specs = [*map(TensorSpec.from_json, fit.converted.description["inputs"])]
    got = run(fit.converted, **plan.feed(specs, ids, ids * 0))["y"][0, 0]
    np.testing.assert_allclose(got, TABLES["words"][ids].sum(0), atol=1e-5)
