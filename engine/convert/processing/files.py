"""The processing files of one upload, from reading them to the plan in the model's description."""

from __future__ import annotations

import io
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from engine.backends.base import SessionConfig
from engine.backends.onnxruntime.session import Session
from engine.backends.pytorch.session import TorchSession
from engine.convert.formats.unpack import ModelFile
from engine.convert.processing.outputs import fit_labels, fit_pooling, float_shapes, read_labels
from engine.convert.processing.preprocessor import fit_preprocessor, read_preprocessor, sample_pixels
from engine.convert.processing.tokenizer import SMALLER_VOCABULARY, TokenizerFile, roles_of
from engine.convert.processing.trial import Trial, Values
from engine.errors import Code, GraphferryError
from engine.graph.converted import Converted
from engine.optimise.samples import Sampler
from engine.options import Options
from engine.processing.plan import TOKENIZER_FILE, Processing, TextPlan
from engine.store.folder import ModelFolder
from engine.tensors.ports import TensorSpec

_EXAMPLE_TOKENS = 11


class ProcessingFiles:
    """Reading them first refuses a bad file before the slow conversion."""

    def __init__(self, folder: ModelFolder, fields: Collection[str], options: Options) -> None:
        def read(field: str, parse: Callable[[bytes], Any]) -> Any:
            return parse(folder.processing_file(field).read_bytes()) if field in fields else None

        self._options = options
        self._tokenizer: TokenizerFile | None = read("tokenizer", TokenizerFile)
        self._image, self._labels = read("preprocessor", read_preprocessor), read("labels", read_labels)

    def convert(
        self, model: ModelFile, convert: Callable[[list[bytes]], Converted], examples: list[bytes]
    ) -> tuple[Converted, list[bytes]]:
        """Gives the conversion with its plan, and its examples. A file that needs an example gets one made up."""
        can_make_example = not examples and (self._tokenizer or self._image)
        try:
            converted = convert(examples)
        except GraphferryError as error:
            if error.code != Code.INPUTS_REQUIRED or not can_make_example:
                raise
            names, failure = [(each["name"], each["optional"]) for each in error.extra["arguments"]], error
        else:
            try:
                return self._with_plan(model, converted, examples), examples
            except GraphferryError as error:
                is_guessed = any(each["code"] == "inputs_inferred" for each in converted.description["warnings"])
                if not is_guessed or not can_make_example or error.extra.get("field") in ("labels", "pooling"):
                    raise
                names = [(each["name"], "optional" in each) for each in converted.description["inputs"]]
                failure = error
        examples = [self._example(names)]
        try:
            converted = convert(examples)
        except GraphferryError as error:
            raise (failure if error.code == Code.INVALID_INPUT else error) from None
        return self._with_plan(model, converted, examples), examples

    def write(self, build: Path) -> None:
        if self._tokenizer:
            (build / TOKENIZER_FILE).write_bytes(self._tokenizer.content)

    def _example(self, names: list[tuple[str, bool]]) -> bytes:
        """An .npz file of two rows."""
        rows: dict[str, Any]
        if self._tokenizer:
            plan, ids = TextPlan(roles_of(names)), self._tokenizer.sample_ids(_EXAMPLE_TOKENS)
            rows = plan.feed([TensorSpec(name, "int64", None) for name in plan.roles], ids, np.zeros_like(ids))
        else:
            rows = {name: sample_pixels(self._image)[None] for name, _ in names[:1]}
        file = io.BytesIO()
        np.savez(file, allow_pickle=False, **{name: np.concatenate([row, row]) for name, row in rows.items()})
        return file.getvalue()

    def _with_plan(self, model: ModelFile, converted: Converted, examples: list[bytes]) -> Converted:
        if not (self._tokenizer or self._image or self._labels):
            return converted
        description = converted.description
        text = image = pooling = labels = tokens = None
        sample: Values = {}
        with self._trial(model, converted) as trial:
            if self._tokenizer:
                text, sample, tokens = self._tokenizer.fit(trial, self._options.max_tokens, description)
                others = [each for each in description["warnings"] if each["code"] != SMALLER_VOCABULARY]
                description["warnings"] = others + self._tokenizer.warnings
            elif self._image:
                image, sample = fit_preprocessor(self._image, trial)
            else:
                with suppress(GraphferryError):  # then the declared shapes are used
                    needed = [spec for spec in trial.inputs if not spec.optional]
                    rows = 2 if self._labels and len(self._labels.names) == 3 else 3  # or they could pass for classes
                    if all(spec.kind == "tensor" for spec in needed):
                        sample = trial.run(Sampler(needed, examples).draw(rows))
        shapes = float_shapes(trial.outputs, sample)
        if self._options.pooling:
            pooling = fit_pooling(self._options.pooling, shapes, tokens)
        if self._labels:
            labels = fit_labels(self._labels, shapes, sample, description)
        description["processing"] = asdict(Processing(text, image, pooling, labels))
        return converted

    @contextmanager
    def _trial(self, model: ModelFile, converted: Converted) -> Iterator[Trial]:
        description = converted.description
        inputs, outputs = ([*map(TensorSpec.from_json, description[side])] for side in ("inputs", "outputs"))
        if converted.onnx:
            yield Trial(inputs, outputs, Session(converted.onnx, threads=1))
            return
        with model.path.open("rb") as file:
            stored = description | {"source": {"format": model.format}}
            yield Trial(inputs, outputs, TorchSession(file, stored, SessionConfig(threads=1)))
