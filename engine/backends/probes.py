"""A build's probes with the CPU's results, to check a GPU against. Their file is small whatever the model's sizes.

A large input is a short run of values that repeats, and a large result is kept as an evenly spaced sample.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from engine.tensors.compare import FLOAT_TOLERANCES
from engine.tensors.dtypes import Array
from engine.tensors.frames import to_buffers, unpack
from engine.tensors.ports import Datum

MAX_INPUT_VALUES = 1 << 25
_KEPT_VALUES = 1 << 14
"""For a probe's inputs together, and again for its results."""
_MIN_KEPT_VALUES = 64
_TOLERANCE_FACTOR = 3
"""On `FLOAT_TOLERANCES`, which are for two runs with the same kernels. In float32 that gives verification's 3e-4."""
_REDUCED_TOLERANCE = 2e-2
_REDUCED_FLIPS = 0.05
"""The part of an integer result, such as predicted classes, that may differ in a reduced precision."""


class Tolerance(NamedTuple):
    is_reduced: bool = False
    """Whether the model rounds to 11 bits or fewer somewhere, as TF32, float16 and int8 do."""
    slack: float = 0.0
    """An absolute error that is allowed besides."""


class Probe(NamedTuple):
    values: dict[str, Datum]
    shapes: dict[str, list[int]]
    """The shapes of the inputs that are plain tensors, whose `values` are flat."""
    results: dict[str, Any]
    """For each tensor in the outputs: its shape, and a sample of its values."""

    @classmethod
    def from_inputs(cls, inputs: Mapping[str, Datum]) -> Probe:
        arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
        count = _kept_count(len(arrays)) - 1  # an odd period, so that rows seldom repeat
        values = {**inputs, **{name: array.flat[:count] for name, array in arrays.items()}}
        return cls(values, {name: list(array.shape) for name, array in arrays.items()}, {})

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def inputs(self) -> dict[str, Any]:
        """A new copy each time, since a model may write to its inputs."""
        values: dict[str, Any] = deepcopy(self.values)
        return values | {name: np.resize(values[name], shape) for name, shape in self.shapes.items()}

    def with_results(self, outputs: Mapping[str, Datum]) -> Probe:
        found = dict(tensors(outputs))
        count = _kept_count(len(found))
        return self._replace(
            results={key: [np.array(x.shape, np.int64), _sample(x, count)] for key, x in found.items()}
        )

    def differences(self, outputs: Mapping[str, Datum], tolerance: Tolerance) -> dict[str, float]:
        """For each tensor that does not match, the part of its values that differ. It is 1 for another shape."""
        found = dict(tensors(outputs))
        differing = dict.fromkeys(sorted(found.keys() ^ self.results.keys()), 1.0)
        for key, (shape, expected) in self.results.items():
            if (got := found.get(key)) is None or (got.dtype, list(got.shape)) != (expected.dtype, shape.tolist()):
                differing[key] = 1.0
            elif part := _differing_part(_sample(got, expected.size), expected, tolerance):
                differing[key] = part
        return differing


def probes_to_bytes(probes: Sequence[Probe], tolerance: Tolerance) -> bytes:
    values: Any = {"values": [probe.values for probe in probes], "results": [probe.results for probe in probes]}
    return b"".join(to_buffers(values, [[probe.shapes for probe in probes], *tolerance]))


def probes_from_bytes(content: bytes) -> tuple[list[Probe], Tolerance]:
    kept: Any
    kept, (shapes, *tolerance) = unpack(content)
    return list(map(Probe, kept["values"], shapes, kept["results"])), Tolerance(*tolerance)


def tensors(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Array]]:
    """Each tensor with its name, which is like `boxes[0]` inside a sequence or a map."""
    for name, value in values.items():
        key = f"{prefix}[{name}]" if prefix else name
        if isinstance(value, np.ndarray):
            yield key, value
        elif value is not None:
            yield from tensors(value if isinstance(value, dict) else dict(enumerate(value)), key)


def _kept_count(tensor_count: int) -> int:
    return max(_MIN_KEPT_VALUES, _KEPT_VALUES >> max(tensor_count - 1, 0).bit_length())


def _sample(array: Array, count: int) -> Array:
    return array.flat[np.linspace(0, array.size - 1, min(count, array.size), dtype=np.int64)]


def _differing_part(got: Array, expected: Array, tolerance: Tolerance) -> float:
    if not expected.size:
        return 0
    if (relative := FLOAT_TOLERANCES.get(expected.dtype.name)) is None:
        part = float((got != expected).mean())
        return 0 if tolerance.is_reduced and part <= _REDUCED_FLIPS else part
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    # Not the largest size, which may be that of a masked score.
    scale = float(np.quantile(sizes, 0.9, method="lower")) if sizes.size else 0.0
    relative = max(_TOLERANCE_FACTOR * relative, _REDUCED_TOLERANCE * tolerance.is_reduced)
    return 1 - float(np.isclose(got, expected, relative, relative * scale + tolerance.slack, equal_nan=True).mean())
