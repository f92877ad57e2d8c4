"""The three models. Their files are made once, by benchmarks.serving.make_model, and cached."""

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

TITLES = {"mlp": "MLP", "minilm": "MiniLM", "resnet": "ResNet-18"}
CASES = 4
"""Different requests, of one row each. The load is made of the first."""
_TOLERANCE = 1e-3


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

    @cached_property
    def _arrays(self) -> dict[str, Array]:
        with np.load(self.cases) as arrays:
            return dict(arrays)

    def inputs(self, case: int = 0) -> dict[str, Array]:
        return {name: array[case : case + 1] for name, array in self._arrays.items() if name != "output"}

    def output(self, case: int = 0) -> Array:
        """PyTorch's."""
        return self._arrays["output"][case : case + 1]

    def check(self, answer: Array, case: int, source: str) -> None:
        expected = self.output(case)
        if answer.shape != expected.shape or not np.abs(answer - expected).max() <= _TOLERANCE * np.abs(expected).max():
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
