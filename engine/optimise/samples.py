"""Inputs to try a model on."""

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

Feed = dict[str, Array]
_USUAL_SIZE = 32
"""Of a free axis with no example: short for text, and enough for the strides of most image models."""


class Sampler:
    """Follows the first example, if there is one, in its sizes and in the integers that it holds."""

    def __init__(self, ports: Sequence[TensorSpec], examples: Sequence[bytes]) -> None:
        self._ports = ports
        self._random = np.random.default_rng(0)
        self._example: Mapping[str, object] = {}
        names = [port.name for port in ports]
        with suppress(GraphferryError):  # an example holds the model's arguments, which need not be the graph's inputs
            self._example = read_inputs(ports, read_arguments(examples[0], names, "Example")) if examples else {}

    def draw(self, rows: int, shorter: int = 0) -> Feed:
        """`rows` is the size of a free axis 0, and `shorter` is taken off the other free axes."""
        return {port.name: self._tensor(port, rows, shorter) for port in self._ports}

    def hostile(self, feed: Feed) -> Feed:
        """`feed` with a row before it that holds a NaN, and integers that are all zero, as in a closed mask."""
        longer = {}
        for port in self._ports:
            array = feed[port.name]
            if _has_rows(port):
                array = np.concatenate([self._tensor(port, 1, 0), array])
                if port.dtype in FLOAT_TOLERANCES:
                    array.flat[:1] = np.nan
                elif port.dtype != "string":
                    array[0] = 0
            longer[port.name] = array
        return longer

    def _tensor(self, port: TensorSpec, rows: int, shorter: int) -> Array:
        example, dtype = self._example.get(port.name), DTYPES[port.dtype]
        pool = example if isinstance(example, np.ndarray) and example.size else None
        shape = [
            axis if isinstance(axis, int) else max(1, (_USUAL_SIZE if pool is None else pool.shape[at]) - shorter)
            for at, axis in enumerate(port.shape or ())
        ]
        if _has_rows(port):
            shape[0] = rows
        if pool is not None:
            return np.asarray(self._random.choice(pool.ravel(), shape))
        if port.dtype in FLOAT_TOLERANCES:
            return np.asarray(self._random.standard_normal(shape)).astype(dtype)
        digits = np.asarray(self._random.integers(0, 2, shape))  # valid as an index and as a mask
        return digits.astype(str).astype(dtype) if port.dtype == "string" else digits.astype(dtype)


def _has_rows(port: TensorSpec) -> bool:
    return port.shape is not None and len(port.shape) > 0 and not isinstance(port.shape[0], int)
