"""The inputs and outputs as `infer` takes them: which axis is the batch, and what size the other free axes get."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from engine.codegen.ir.expressions import Buffer, Load, Role
from engine.codegen.ir.indices import Index, flatten, times_batch
from engine.codegen.ir.tensors import Rows, Tensor
from engine.codegen.refusals import Refusals
from engine.errors import excerpt
from engine.tensors.ports import Axis, TensorSpec

_DTYPES = ("float32", "int64", "int32", "bool")
_FIX_AXIS = (
    "Only the batch axis can be free: convert with a 'signature' that gives each other axis a number, "
    'such as [{"shape": ["batch", 3, 32, 32]}].'
)


@dataclass(frozen=True)
class Parameter:
    """One of `infer`'s pointers. `fixed` lists the axes that are free in the model."""

    buffer: Buffer
    shape: tuple[int, ...]
    rows: Rows | None
    fixed: tuple[int, ...] = ()

    @property
    def row_size(self) -> int:
        """How far apart the rows start."""
        return math.prod(self.shape[self.rows.axis :]) // self.rows.outer if self.rows else 0

    def element(self, index: Index) -> Load:
        """Counted from the start of the current row."""
        position, size = flatten(index, self.shape), self.row_size
        if size not in (0, self.buffer.size):
            position = times_batch(position // size) * size + position % size
        return Load(self.buffer, position)

    def tensor(self) -> Tensor:
        return Tensor(self.buffer.dtype, self.shape, self.element, self.rows)


def named_axes(axes: Sequence[int]) -> str:
    return f"{'axis' if len(axes) == 1 else 'axes'} {' and '.join(map(str, axes))}"


def is_supported(port: TensorSpec, side: str, refusals: Refusals) -> bool:
    if port.kind != "tensor":
        fault = f"is a {port.kind}"
    elif port.dtype not in _DTYPES:
        fault = f"is {port.dtype}, and not float32"
    elif port.shape is None and side == "input":
        fault = "has no fixed rank"
    else:
        return True
    refusals.add(f"{side} {excerpt(port.name)}", fault, source=port.name)
    return False


def input_parameters(
    ports: Sequence[TensorSpec], usual: Mapping[str, Sequence[int | None]], refusals: Refusals
) -> dict[str, Parameter]:
    """`usual` holds the sizes that free axes may be fixed at, by input."""
    batch, parameters = _batch_names(ports, usual), {}
    for port in ports:
        if not is_supported(port, "input", refusals):
            continue
        axes, sizes = port.shape or (), dict(enumerate(usual.get(port.name, ())))
        place = next((at for at, axis in enumerate(axes) if axis in batch and (axis or not at)), None)
        fixed = {at: sizes.get(at) for at, axis in enumerate(axes) if not isinstance(axis, int) and at != place}
        if loose := [at for at, size in fixed.items() if size is None or (axes[at] and axes[at] in batch)]:
            fault = f"leaves {named_axes(loose)} free"
            refusals.add(f"input {excerpt(port.name)}", fault, source=port.name, remedy=_FIX_AXIS)
            continue
        shape = tuple(axis if isinstance(axis, int) else fixed.get(at, 1) or 0 for at, axis in enumerate(axes))
        buffer = Buffer(Role.INPUT, np.dtype(port.dtype), math.prod(shape))
        parameters[port.name] = Parameter(buffer, shape, None if place is None else Rows(place), tuple(fixed))
    return parameters


def _batch_names(ports: Sequence[TensorSpec], usual: Mapping[str, Sequence[int | None]]) -> set[Axis]:
    """The axis called "batch", or else the first free first axis; and other free first axes that may be the same."""
    free = [
        (axis, at, size)
        for port in ports
        for at, (axis, size) in enumerate(zip_longest(port.shape or (), usual.get(port.name, ())))
        if not isinstance(axis, int) and (axis == "batch" or "batch" not in (port.shape or ()) or at)
    ]
    candidates = [each for each in free if each[0] == "batch"] or [each for each in free if each[1] == 0]
    if not candidates:
        return set()
    (name, _, rows), inner = candidates[0], {axis for axis, at, _ in free if at and axis}
    alike = (axis for axis, at, size in free if not at and axis not in inner and (size == rows or None in (size, rows)))
    return {name, *alike}
