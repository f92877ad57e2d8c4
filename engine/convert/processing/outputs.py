"""Finds the output that a model's labels or its pooling belong to."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.convert.processing.squashing import is_squashed
from engine.convert.processing.trial import Values, json_object, misfit, refused
from engine.errors import excerpt
from engine.processing.plan import Labels, Pooling, Scores, has_classes
from engine.tensors.dtypes import is_float
from engine.tensors.file_kinds import file_kind
from engine.tensors.json_in import decode_text
from engine.tensors.ports import Axis, TensorSpec, show_shape

_EXPECTED = "a text file with one label on each line, or a config.json with id2label"
_SCORES: dict[str | None, Scores | None] = {
    None: None, "single_label_classification": None, "multi_label_classification": "sigmoid", "regression": "none",
}  # fmt: skip
"""By `problem_type`. With None, the number of labels decides."""
_Shapes = dict[str, tuple[Axis, ...]]


@dataclass(frozen=True)
class LabelsFile:
    names: list[str]
    scores: Scores | None = None


def read_labels(content: bytes) -> LabelsFile:
    try:
        text = decode_text(content, "strict")
    except UnicodeDecodeError:
        raise refused("labels", f"must be {_EXPECTED}, but is {file_kind(content) or 'not in UTF-8'}.") from None
    if not text.lstrip().startswith(("{", '["', "[\n", "[\r")):
        names = [line.strip() for line in text.rstrip().replace("\r\n", "\n").replace("\r", "\n").split("\n")]
        if "" in names:
            raise refused("labels", f"has no label in line {names.index('') + 1}. Give each class one line.")
        return LabelsFile(names)
    config = json_object("labels", content, _EXPECTED)
    if not isinstance(by_index := config.get("id2label"), dict) or not by_index:
        raise refused("labels", f"must be {_EXPECTED}, but this JSON has no id2label.")
    ordered: list[Any] = [by_index.get(str(index)) for index in range(len(by_index))]
    for index, name in enumerate(ordered):
        if not isinstance(name, str) or name.encode(errors="replace").decode() != name:
            raise refused("labels", f"has {len(ordered)} entries in id2label, but no text for the index {index}.")
    if not isinstance(problem := config.get("problem_type"), str | None) or problem not in _SCORES:
        raise refused("labels", f"has the problem_type {excerpt(problem)}, which is not implemented.")
    return LabelsFile(ordered, _SCORES[problem])


def float_shapes(specs: list[TensorSpec], sample: Values) -> _Shapes:
    """Of the floating-point outputs: as a trial gave them, or else as the model declares them."""
    arrays = {name: value for name, value in sample.items() if isinstance(value, np.ndarray)}
    return {
        spec.name: arrays[spec.name].shape if spec.name in arrays else spec.shape or ()
        for spec in specs
        if spec.kind == "tensor" and is_float(spec.dtype) and not spec.role
    }


def fit_labels(file: LabelsFile, shapes: _Shapes, sample: Values, description: Mapping[str, Any]) -> Labels:
    count = len(file.names)
    fitting = [name for name, shape in shapes.items() if has_classes(shape, count)]
    if not fitting:
        fault = f"has {count} labels, but no output has {count} scores for each row: the model gives {_show(shapes)}."
        if any(len(shape) > 2 and count in shape[1:] for shape in shapes.values()):
            raise misfit("labels", f"{fault} Labels for each token, pixel or box are not implemented. Leave them out.")
        raise misfit("labels", f"{fault} Send one label for each class.")
    output = "logits" if "logits" in fitting else fitting[0]
    if is_squashed(description, output, sample.get(output), count):
        return Labels(file.names, output, "none")
    return Labels(file.names, output, file.scores or ("sigmoid" if count == 1 else "softmax"))


def fit_pooling(method: Any, shapes: _Shapes, tokens: int | None) -> Pooling:
    """`shapes` are those for one sample, which has this many `tokens` if it is text."""
    for name, shape in sorted(shapes.items(), key=lambda item: item[0] != "sentence_embedding"):
        sizes = [axis for axis in shape if isinstance(axis, int)]
        is_pooled = len(sizes) > 1 and set(sizes[2:]) <= {1}
        is_by_token = len(sizes) == 3 and tokens in (None, sizes[1])
        if is_pooled if method == "model" else is_by_token:
            return Pooling(method, name, math.prod(sizes[1:]) if method == "model" else sizes[2])
    if method == "model":
        raise misfit("pooling", f"is model, which needs an output [batch, features], but it gives {_show(shapes)}.")
    raise misfit(
        "pooling",
        f"is {method}, which needs an output [batch, tokens, features], but the model gives {_show(shapes)}. "
        "If it pools by itself, use pooling=model.",
    )


def _show(shapes: _Shapes) -> str:
    return ", ".join(f"{name!r} {show_shape(shape)}" for name, shape in shapes.items()) or "no floating-point tensor"
