"""The workloads: each is a model and its requests. benchmarks.serving.make_model makes their files once."""

from __future__ import annotations

import hashlib
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks.serving.environments import CACHE
from engine.tensors.dtypes import Array

UNIFORM = {"mlp": "MLP", "minilm": "MiniLM", "resnet": "ResNet-18"}
"""The workloads that every peer runs."""
SENTENCES = {"sentences": "MiniLM on sentences", "short-sentences": "MiniLM on short sentences"}
MIXED = {"ranker": "two inputs", "ranker-mixed": "two inputs, mixed lengths"} | SENTENCES
"""Workloads that Triton runs, of several input types or of many lengths."""
REDUCED = {"resnet50": "ResNet-50", "minilm": "MiniLM"}
"""The workloads that are served at lower precisions."""
TITLES = UNIFORM | MIXED | REDUCED
TOLERANCE = 1e-3
"""Of the largest difference from PyTorch's answer, over the answer's largest magnitude."""
REDUCED_TOLERANCES = {"int8": 0.25, "bfloat16": 0.05}


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path

    @property
    def traced(self) -> Path:
        return self.folder / "traced.pt"

    @property
    def exported(self) -> Path:
        """By PyTorch's own exporter. The peers serve this."""
        return self.folder / "exported.onnx"

    @property
    def cases(self) -> Path:
        return self.folder / "cases.npz"

    @property
    def example(self) -> Path:
        """Real inputs to calibrate on, none of which is a case. Only some models have the file."""
        return self.folder / "example.npz"

    @cached_property
    def _cases(self) -> list[dict[str, Array]]:
        cases: dict[str, dict[str, Array]] = {}
        with np.load(self.cases) as arrays:
            for key, array in arrays.items():
                case, name = key.split(".")
                cases.setdefault(case, {})[name] = array
        return list(cases.values())

    @property
    def case_count(self) -> int:
        """How many different requests there are, of one row each. The load is made of them in turn."""
        return len(self._cases)

    def inputs(self, case: int = 0) -> dict[str, Array]:
        return {name: array for name, array in self._cases[case].items() if name != "output"}

    def output(self, case: int = 0) -> Array:
        """PyTorch's, for this request alone."""
        return self._cases[case]["output"]

    def shape(self, name: str) -> list[int]:
        """Of an input or the output, with -1 for an axis on which the cases differ."""
        axes = zip(*(case[name].shape for case in self._cases), strict=True)
        return [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in axes]

    def check(self, answer: Array, case: int, source: str, tolerance: float = TOLERANCE) -> None:
        expected = self.output(case)
        if answer.shape != expected.shape or not np.abs(answer - expected).max() <= tolerance * np.abs(expected).max():
            raise RuntimeError(f"{source} does not give PyTorch's answer for {TITLES[self.name]}")


def cached_model(name: str) -> Model:
    recipe = [Path(__file__).with_name("make_model.py").read_text()]
    recipe += map(metadata.version, ("torch", "transformers", "onnxscript"))
    model = Model(name, CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}")
    if not model.cases.exists():
        print(f"Making {TITLES[name]} in {model.folder}", file=sys.stderr)
        model.folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "benchmarks.serving.make_model", name, model.folder], check=True)
    return model
