"""The inputs that the error is measured on: the examples, synthetic inputs, and random variations of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from engine.importer.interface.interface import Interface
from engine.optimise.samples import Sampler
from engine.tensors.files import read_arguments
from engine.tensors.json_in import read_inputs
from engine.tensors.ports import TensorSpec
from engine.tensors.torch_arrays import to_array
from engine.torch_private import tree_map

Feed = Mapping[str, Any]
_BATCH_SIZES = (4, 1)


def example_inputs(specs: Sequence[TensorSpec], examples: Sequence[bytes], interface: Interface | None) -> list[Feed]:
    """The examples as graph inputs. For a PyTorch file, `interface` already holds them, or synthetic ones."""
    names = [spec.name for spec in specs]
    if interface is None:
        return [read_inputs(specs, read_arguments(example, names, "Example")) for example in examples]
    named = (tree_map(_as_array, interface.by_name(given)) for given in interface.examples)
    return [{name: value for name, value in sample.items() if name in names} for sample in named]


def _as_array(leaf: Any) -> Any:
    return to_array(leaf) if isinstance(leaf, Tensor) else np.array(leaf, object)


def synthetic_inputs(specs: Sequence[TensorSpec]) -> list[Feed]:
    sampler = Sampler([spec for spec in specs if not spec.optional], [])
    return [sampler.draw(rows) for rows in _BATCH_SIZES]


def variations(samples: Sequence[Feed], count: int) -> Iterator[Feed]:
    """Randomly perturbed copies of the inputs, so that the measured error does not rest on one lucky example."""
    random = np.random.default_rng(0)

    def varied(array: Any) -> Any:
        if not isinstance(array, np.ndarray) or not array.ndim or not array.size:
            return array
        if array.dtype.kind != "f":
            return random.permuted(array, axis=-1)
        if (array == array.flat[0]).all():  # a placeholder, such as zeros
            return (array + random.standard_normal(array.shape)).astype(array.dtype)
        # Each element keeps its sign and its order of magnitude, since features may have units of their own.
        return (array * random.uniform(0.25, 1.75, array.shape)).astype(array.dtype)

    for number in range(count):
        yield tree_map(varied, dict(samples[number % len(samples)]))
