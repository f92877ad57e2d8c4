"""Compiles generated headers into one program, and runs them on arrays. The tests use it too."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from engine.tensors.dtypes import Array

STRICT = ("-std=c++17", "-Wall", "-Wextra", "-Werror")
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
_DRIVER = Path(__file__).with_name("compiled.cpp")


@dataclass(frozen=True)
class Run:
    ok: bool
    outputs: list[Array]
    allocations: int
    seconds: float
    """For one call."""


class Compiled:
    """`headers` are by their namespaces."""

    def __init__(self, folder: Path, headers: Mapping[str, str], *flags: str) -> None:
        self._program, self._namespaces = folder / "program", list(headers)
        for number, text in enumerate(headers.values()):
            (folder / f"model{number}.hpp").write_text(text)
        includes = "".join(f'#include "model{number}.hpp"\n' for number in range(len(headers)))
        models = ", ".join(f"{namespace}::Model" for namespace in headers)
        (folder / "models.hpp").write_text(f"{includes}#define MODELS {models}\n")
        (folder / "second.cpp").write_text(includes)  # a header must link when two files include it
        _run(["g++", *STRICT, *flags, f"-I{folder}", _DRIVER, folder / "second.cpp", "-o", self._program])

    def run(self, namespace: str, batch: int, inputs: Sequence[Array], like: Sequence[Array], *, calls: int = 1) -> Run:
        """The outputs get the shapes and dtypes of `like`. Each pointer has just its own bytes, for the sanitizers."""
        with tempfile.TemporaryDirectory() as scratch:
            arrays = [*inputs, *(np.ones_like(array) for array in like)]
            files = [Path(scratch, str(number)) for number in range(len(arrays))]
            for file, array in zip(files, arrays, strict=True):
                file.write_bytes(array.tobytes())
            numbers = (self._namespaces.index(namespace), batch, calls)
            ok, allocations, seconds = _run([self._program, *map(str, numbers), *files]).split()
            results = zip(files[len(inputs) :], like, strict=True)
            outputs = [np.fromfile(file, array.dtype).reshape(array.shape) for file, array in results]
        return Run(ok == "1", outputs, int(allocations), float(seconds))


def _run(command: Sequence[str | Path]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=600)
    if done.returncode:
        raise RuntimeError(done.stderr[:6000])
    return done.stdout
