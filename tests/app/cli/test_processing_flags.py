import json
from pathlib import Path

import pytest

from tests.support.onnx_models import parsed
from tests.support.processing import encoder_file, photo, saved, states, tokenizer_file


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())


def test_a_sentence_transformers_folder_gives_its_processing(graphferry):
    write(
        {
            "repo/onnx/model.onnx": encoder_file(),
            "repo/tokenizer.json": tokenizer_file(),
            "repo/config.json": {"architectures": ["BertModel"], "id2label": {"0": "LABEL_0"}},
            "repo/sentence_bert_config.json": {"max_seq_length": 4},
            "repo/1_Pooling/config.json": {"pooling_mode_cls_token": False, "pooling_mode_lasttoken": True},
        }
    )
    (result,) = (each for each in graphferry("convert", "repo", "--json").json["results"] if each["model"])
    assert result["model"]["processing"] == {"text": {"max_tokens": 4}, "pooling": "last", "dimensions": 4}
    reply = graphferry("infer", result["model"]["id"], "--text", "a fine film", "--truncate", "--json").json
    last = states("a fine")[-1]
    assert reply["outputs"]["embedding"]["data"][0] == pytest.approx(last / (last**2).sum() ** 0.5, abs=1e-6)
    write({"repo/modules.json": [{"type": "sentence_transformers.models.Dense"}]})
    assert "the module Dense, which is not implemented" in graphferry("convert", "repo").err
    write({"repo/config_sentence_transformers.json": {"prompts": {"q": "query: "}, "default_prompt_name": "q"}})
    assert "default_prompt_name, which is not implemented" in graphferry("convert", "repo").err


def test_a_classifiers_folder_gives_its_limit_and_its_kind_of_scores(graphferry):
    config = {"id2label": dict(enumerate("nesw")), "problem_type": "multi_label_classification"}
    write({"net.onnx": encoder_file(), "tokenizer.json": tokenizer_file(), "labels.txt": b"n\ne\ns\nw\n"})
    write({"config.json": config | {"max_position_embeddings": 20}, "tokenizer_config.json": {"model_max_length": 9}})
    processing = graphferry("convert", "net.onnx", "--json").json["processing"]
    assert processing == {"text": {"max_tokens": 9}, "labels": 4, "scores": "sigmoid"}
    write({"tokenizer_config.json": {"truncation_side": "left"}})
    assert "truncation_side left" in graphferry("convert", "net.onnx").err


def test_images_are_classified_with_the_labels_beside_the_model(graphferry):
    model = parsed("(float[b, 3, h, w] x) => (float[b, 3, 1, 1] y) { y = GlobalMaxPool(x) }")
    write({"net.onnx": model, "labels.txt": b"red\ngreen\nblue\n", "a.png": saved(photo())})
    write({"preprocessor_config.json": {"size": 8, "do_pad": True}})
    refusal = graphferry("infer", "net.onnx", "a.png")
    assert refusal.code and "'do_pad'" in refusal.err and "--no-processing" in refusal.err
    shown = graphferry("infer", "net.onnx", "a.png", "a.png", "--preprocessor", "imagenet", "--top-k", 1).out
    assert (shown.count("blue"), shown.count("red")) == (2, 0)
    write({"preprocessor_config.json": {"size": 8}, "labels.txt": b"cat\ndog\n"})
    ran = graphferry("convert", "net.onnx", "--json")
    assert ran.json["processing"] == {"image": {"size": [8, 8]}} and "without its folder's labels" in ran.err
