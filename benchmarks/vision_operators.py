"""Compares both runtimes with real torchvision, on its operators and its stock transforms.

Each model is scripted, or exported, by the interpreter that has torchvision, which also gives the expected results.
The converted graph and the PyTorch runtime then run it on other sizes, and on awkward boxes.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serving.environments import torchvision_python
from engine.backends.onnxruntime.session import Session
from engine.convert.pipeline import convert
from engine.errors import GraphferryError
from engine.importer.opening import open_script
from engine.options import Options
from engine.tensors.dtypes import Array
from engine.tensors.torch_arrays import to_array, to_tensor
from engine.torch_private import tree_leaves
from tests.support.service import npz

_TOLERANCES = {"float32": 2e-4, "float64": 1e-9}
_LEVELS = {"uint8": 1, "float32": 1 / 255 / 0.22}
"""One level of a byte, as it is or normalised. A resized byte that lies half way between two may round either way."""
_MAX_TIES = 0.01


def _arrays(path: Path) -> list[Array]:
    with np.load(path) as file:
        return list(file.values())


def _agree(results: Sequence[Array], expected: Sequence[Array], image: Array | None) -> bool:
    """`image` is given if it is resized. A position in it is rounded, in PyTorch too, which moves the weights."""

    def same(got: Array, wanted: Array) -> bool:
        margin = _TOLERANCES.get(wanted.dtype.name, 0)
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return False
        if image is not None and image.dtype == np.float32:
            margin = max(margin, float(np.ptp(wanted) * max(image.shape) * np.finfo(np.float32).eps))
        close = np.isclose(got, wanted, _TOLERANCES.get(wanted.dtype.name, 0), margin, equal_nan=True)
        if image is not None and image.dtype == np.uint8:
            return bool(close.mean() > 1 - _MAX_TIES) and np.allclose(got, wanted, 0, _LEVELS[wanted.dtype.name])
        return bool(close.all())

    return len(results) == len(expected) and all(map(same, results, expected))


def compare(model: Path) -> bool:
    """Prints a row: the sets that each runtime gets wrong, and its CPU time on the last set, which is the largest."""
    inputs = sorted(model.parent.glob("*.in.npz"))
    script = open_script(model, "pt2" if model.suffix == ".pt2" else "torchscript", None)
    try:
        converted = convert(model, Options(), [npz(_arrays(inputs[0]))])
    except GraphferryError as error:
        print(f"{model.parent.name:34} refused: {error.detail}")
        return False
    assert converted.onnx is not None
    session, names = Session(converted.onnx, threads=1), [port["name"] for port in converted.description["inputs"]]
    runtimes: dict[str, Callable[[list[Array]], list[Any]]] = {
        "onnx": lambda given: list(session.run(dict(zip(names, given, strict=True))).values()),
        "torch": lambda given: list(map(to_array, tree_leaves(script.run(list(map(to_tensor, given)))))),
    }
    cells, passed = [], True
    for runtime, run in runtimes.items():
        wrong = []
        for path in inputs:
            given, label, started = _arrays(path), path.name.removesuffix(".in.npz"), time.process_time()
            try:
                results = run(given)
            except (GraphferryError, RuntimeError) as error:
                wrong.append(f"{label} ({error})")
                continue
            seconds = time.process_time() - started
            expected = _arrays(path.with_name(f"{label}.out.npz"))
            image = given[0] if model.parent.name.startswith("transforms") else None
            wrong += [] if _agree(results, expected, image) else [label]
        cells.append(f"{runtime}: " + (f"FAILS {', '.join(wrong)}" if wrong else f"{seconds * 1000:6.0f} ms"))
        passed &= not wrong
    print(f"{model.parent.name:34} {len(inputs):2} sets  {'  '.join(cells)}  {(model.parent / 'time').read_text()}")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="an interpreter that has torchvision; without it, one is installed")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        maker = Path(__file__).with_name("vision_cases.py")
        subprocess.run([arguments.python or torchvision_python(), "-P", maker, folder, arguments.only], check=True)
        results = [compare(model) for model in sorted(Path(folder).glob("*/model.*"))]
    print(f"{sum(results)} of {len(results)} agree with torchvision.")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
