"""Maps inputs and outputs to `infer`'s parameters: finds the batch axis, and fixes the other dynamic axes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from engine.codegen.ir.expressions import Buffer, Load, Role
from engine.codegen.ir.indices import Index, flatten, times_batch
from engine.codegen.ir.tensors import LazyTensor, Rows
from engine.codegen.refusals import Refusals
from engine.errors import excerpt
from engine.tensors.ports import Axis, TensorSpec

_DTYPES = ("float32", "int64", "int32", "bool")
_FIX_AXIS = (
    "Only the batch axis can be free: convert with a 'signature' that gives each other axis a number, "
    'such as [{"shape": ["batch", 3, 32, 32]}].'
)


@dataclass(frozen=True)
class InferParameter:
    """One of `infer`'s pointers. `fixed` lists the axes that are dynamic in the model, and fixed in the header."""

    buffer: Buffer
    shape: tuple[int, ...]
    rows: Rows | None
    fixed: tuple[int, ...] = ()

    @property
    def row_size(self) -> int:
        """The number of elements from the start of one row to the start of the next."""
        return math.prod(self.shape[self.rows.axis :]) // self.rows.outer if self.rows else 0

    def element(self, index: Index) -> Load:
        """The load of an element, addressed from the start of the current row."""
        position, size = flatten(index, self.shape), self.row_size
        if size not in (0, self.buffer.size):
            position = times_batch(position // size) * size + position % size
        return Load(self.buffer, position)

    def tensor(self) -> LazyTensor:
        return LazyTensor(self.buffer.dtype, self.shape, self.element, self.rows)


def named_axes(axes: Sequence[int]) -> str:
    return f"{'axis' if len(axes) == 1 else 'axes'} {' and '.join(map(str, axes))}"


def is_supported(spec: TensorSpec, side: str, refusals: Refusals) -> bool:
    if spec.kind != "tensor":
        fault = f"is a {spec.kind}"
    elif spec.dtype not in _DTYPES:
        fault = f"is {spec.dtype}, and not float32"
    elif spec.shape is None and side == "input":
        fault = "has no fixed rank"
    else:
        return True
    refusals.add(f"{side} {excerpt(spec.name)}", fault, source=spec.name)
    return False


def input_parameters(
    specs: Sequence[TensorSpec], example_sizes: Mapping[str, Sequence[int | None]], refusals: Refusals
) -> dict[str, InferParameter]:
    """`example_sizes` has, for each input, the sizes at which its dynamic axes may be fixed."""
    batch, parameters = _batch_names(specs, example_sizes), {}
    for spec in specs:
        if not is_supported(spec, "input", refusals):
            continue
        axes, sizes = spec.shape or (), dict(enumerate(example_sizes.get(spec.name, ())))
        place = next((at for at, axis in enumerate(axes) if axis in batch and (axis or not at)), None)
        fixed = {at: sizes.get(at) for at, axis in enumerate(axes) if not isinstance(axis, int) and at != place}
        if loose := [at for at, size in fixed.items() if size is None or (axes[at] and axes[at] in batch)]:
            fault = f"leaves {named_axes(loose)} free"
            refusals.add(f"input {excerpt(spec.name)}", fault, source=spec.name, remedy=_FIX_AXIS)
            continue
        shape = tuple(axis if isinstance(axis, int) else fixed.get(at, 1) or 0 for at, axis in enumerate(axes))
        buffer = Buffer(Role.INPUT, np.dtype(spec.dtype), math.prod(shape))
        parameters[spec.name] = InferParameter(buffer, shape, None if place is None else Rows(place), tuple(fixed))
    return parameters


def _batch_names(specs: Sequence[TensorSpec], example_sizes: Mapping[str, Sequence[int | None]]) -> set[Axis]:
    """The names of the batch axis: "batch" or else the first dynamic axis 0, and each axis 0 that may equal it."""
    free = [
        (axis, at, size)
        for spec in specs
        for at, (axis, size) in enumerate(zip_longest(spec.shape or (), example_sizes.get(spec.name, ())))
        if not isinstance(axis, int) and (axis == "batch" or "batch" not in (spec.shape or ()) or at)
    ]
    candidates = [each for each in free if each[0] == "batch"] or [each for each in free if each[1] == 0]
    if not candidates:
        return set()
    (name, _, rows), inner = candidates[0], {axis for axis, at, _ in free if at and axis}
    alike = (axis for axis, at, size in free if not at and axis not in inner and (size == rows or None in (size, rows)))
    return {name, *alike}
