"""Compares our answers, from raw text and JPEGs, with those of sentence-transformers and of transformers' pipelines.

    python -m benchmarks.processing.agreement --write docs/text-and-images.md

The models are downloaded from Hugging Face. It exits with an error if a label differs, or a number by more than 1e-4.
"""

from __future__ import annotations

import io
import json
import sys
from base64 import b64encode
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import openai
import transformers
from PIL import ExifTags, Image

from benchmarks.pages import command_line, publish, table
from benchmarks.processing.models import MINILM, ONNX, RESNET, SST2, TRACED, VIT, jpegs, model_folder, store
from benchmarks.processing.peers import SENTENCE_TRANSFORMERS, reference_embeddings
from benchmarks.samples import sentences
from engine.convert.processing.preprocessor import CLASSES, read_preprocessor
from engine.processing.images import prepare
from tests.support.service import Service, decode, serving, succeeded

_TOLERANCE = 1e-4
_ODD_TEXTS = ("", "  A FINE film!\n", "Ça, c'est très ennuyeux 😴", "東京は素晴らしい", "It was dull. " * 150)
"""The last is too long for the models, and is truncated on both sides of the comparison."""


class Comparison(NamedTuple):
    model: str
    inputs: str
    error: float
    """The largest difference in an embedding, a logit or a pixel."""
    same_labels: bool | None = None
    score_error: float = 0.0


def _embeddings(service: Service, file: str, texts: list[str], expected: Any) -> Comparison:
    store(service.url, model_folder(MINILM) / file, "minilm")
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="minilm", input=texts, extra_body={"truncate": True})
    error = np.abs(np.array([each.embedding for each in reply.data]) - expected).max()
    return Comparison(f"{MINILM}, {'ONNX' if file == ONNX else 'traced'}", f"{len(texts)} texts", float(error))


def _classes(service: Service, name: str, fields: dict[str, Any], items: Sequence[Any], **options: Any) -> Comparison:
    store(service.url, model_folder(name) / TRACED, "classifier")
    reply = succeeded(service.client.post("/infer", json={"model": "classifier", **fields}))
    kind = "text" if "text" in fields else "image"
    pipeline, logits = transformers.pipeline(f"{kind}-classification", name, device="cpu"), []
    pipeline.model.register_forward_hook(lambda _module, _inputs, result: logits.append(result.logits.numpy().copy()))
    expected = [each for row in pipeline(list(items), top_k=5, **options) for each in row]
    pairs = list(zip((each for row in reply["top"] for each in row), expected, strict=True))
    return Comparison(
        name,
        f"{len(items)} {'texts' if kind == 'text' else 'JPEGs'}",
        float(np.abs(decode(*reply["outputs"].values()) - np.concatenate(logits)).max()),
        all(ours["label"] == theirs["label"] for ours, theirs in pairs),
        max(abs(ours["score"] - theirs["score"]) for ours, theirs in pairs),
    )


def _preprocessors(files: Sequence[bytes]) -> Comparison:
    """Each implemented class, with its defaults and with a size given as one number, as older files have it."""
    images, errors = [Image.open(io.BytesIO(file)).convert("RGB") for file in files], []
    for name, settings in product(CLASSES, ({}, {"size": 200})):
        plan = read_preprocessor(json.dumps({"image_processor_type": f"{name}ImageProcessor", **settings}).encode())
        processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
        errors += [np.abs(prepare(each, plan, "", 64) - processor(each)["pixel_values"][0]).max() for each in images]
    return Comparison(f"the pixels of {len(CLASSES)} preprocessor classes", f"{len(files)} JPEGs", float(max(errors)))


def _variants(content: bytes) -> list[bytes]:
    """The photograph as a phone held upright saves it, in grey, and in CMYK."""
    image, exif, files = Image.open(io.BytesIO(content)), Image.Exif(), [io.BytesIO() for _ in range(3)]
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(files[0], "JPEG", exif=exif)
    image.convert("L").save(files[1], "JPEG")
    image.convert("CMYK").save(files[2], "JPEG")
    return [file.getvalue() for file in files]


def main() -> None:
    page = command_line(__doc__).parse_args().write
    transformers.logging.disable_progress_bar()
    texts, files = [*sentences(40), *_ODD_TEXTS], jpegs()
    files += _variants(files[1])
    expected = reference_embeddings(model_folder(MINILM), texts)
    with serving("--device", "cpu", "--converter-idle", "600") as service:
        results = [_embeddings(service, file, texts, expected) for file in (TRACED, ONNX)]
        results.append(_classes(service, SST2, {"text": texts, "truncate": True}, texts, truncation=True))
        images = {"images": [b64encode(file).decode() for file in files]}
        results += [
            _classes(service, name, images, [Image.open(io.BytesIO(f)) for f in files]) for name in (RESNET, VIT)
        ]
    results.append(_preprocessors(files))
    labels = {None: "", True: "the same", False: "DIFFERENT"}
    rows = [
        [
            each.model,
            each.inputs,
            f"{each.error:.1e}",
            labels[each.same_labels],
            f"{each.score_error:.1e}" * (each.same_labels is not None),
        ]
        for each in results
    ]
    head = ["model", "inputs", "largest error", "top labels", "largest error of a score"]
    versions = f"Against {SENTENCE_TRANSFORMERS.replace('==', ' ')} and transformers {transformers.__version__}:"
    publish(f"{versions}\n\n{table(head, rows)}", page, "agreement")
    is_same = all(max(each.error, each.score_error) <= _TOLERANCE and each.same_labels is not False for each in results)
    sys.exit(0 if is_same else "An answer differs.")


if __name__ == "__main__":
    main()
