"""Random inputs for trial runs of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from engine.errors import GraphferryError
from engine.tensors.compare import FLOAT_TOLERANCES
from engine.tensors.dtypes import DTYPES, Array
from engine.tensors.files import read_arguments
from engine.tensors.json_in import read_inputs
from engine.tensors.ports import TensorSpec

Sample = dict[str, Array]
_DEFAULT_SIZE = 32
"""The size of a dynamic axis with no example: short for text, and enough for the strides of most image models."""


class Sampler:
    """Draws random inputs. If there is an example, they have its sizes and are sampled from its values."""

    def __init__(self, specs: Sequence[TensorSpec], examples: Sequence[bytes]) -> None:
        self._specs = specs
        self._random = np.random.default_rng(0)
        self._example: Mapping[str, object] = {}
        names = [spec.name for spec in specs]
        with suppress(GraphferryError):  # an example holds the model's arguments, which need not be the graph's inputs
            self._example = read_inputs(specs, read_arguments(examples[0], names, "Example")) if examples else {}

    def draw(self, rows: int, shorter: int = 0) -> Sample:
        """`rows` is the size of a dynamic axis 0, and `shorter` is subtracted from the other dynamic axes."""
        return {spec.name: self._tensor(spec, rows, shorter) for spec in self._specs}

    def adversarial(self, sample: Sample) -> Sample:
        """`sample` with an extra first row: its floats include a NaN, and its integers are 0, as in an empty mask."""
        longer = {}
        for spec in self._specs:
            array = sample[spec.name]
            if _has_rows(spec):
                array = np.concatenate([self._tensor(spec, 1, 0), array])
                if spec.dtype in FLOAT_TOLERANCES:
                    array.flat[:1] = np.nan
                elif spec.dtype != "string":
                    array[0] = 0
            longer[spec.name] = array
        return longer

    def _tensor(self, spec: TensorSpec, rows: int, shorter: int) -> Array:
        example, dtype = self._example.get(spec.name), DTYPES[spec.dtype]
        pool = example if isinstance(example, np.ndarray) and example.size else None
        shape = [
            axis if isinstance(axis, int) else max(1, (_DEFAULT_SIZE if pool is None else pool.shape[at]) - shorter)
            for at, axis in enumerate(spec.shape or ())
        ]
        if _has_rows(spec):
            shape[0] = rows
        if pool is not None:
            return np.asarray(self._random.choice(pool.ravel(), shape))
        if spec.dtype in FLOAT_TOLERANCES:
            return np.asarray(self._random.standard_normal(shape)).astype(dtype)
        digits = np.asarray(self._random.integers(0, 2, shape))  # valid as an index and as a mask
        return digits.astype(str).astype(dtype) if spec.dtype == "string" else digits.astype(dtype)


def _has_rows(spec: TensorSpec) -> bool:
    return spec.shape is not None and len(spec.shape) > 0 and not isinstance(spec.shape[0], int)
