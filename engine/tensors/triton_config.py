"""What a Triton config.pbtxt tells clients about one version of a model: names, shapes and labels."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from engine.errors import Code, GraphferryError, excerpt
from engine.tensors.dtypes import DTYPES
from engine.tensors.json_in import read_tensor
from engine.tensors.ports import Datum, TensorSpec, show_shape

FREE = -1
_MAX_SUPPLIED_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class TensorConfig:
    """An input or output. As in Triton, `dims` and `reshape` leave out the batch axis."""

    name: str
    port: str
    """The model's own name for it."""
    dims: tuple[int, ...]
    """The shape that clients see."""
    reshape: tuple[int, ...] | None = None
    """The shape that the model sees, if it differs."""
    allow_ragged_batch: bool = False
    """The model takes this input flattened."""
    format: str = "FORMAT_NONE"
    label_filename: str = ""
    labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class SuppliedInput:
    """An input of a sequence that the server gives the model: its first state, or a control."""

    port: str
    kind: str
    """`state`, or the control's: `start`, `ready`, `end` or `corrid`."""
    dims: tuple[int, ...] = (1,)
    values: tuple[float, ...] = (0, 1)
    """A control's false and true."""


@dataclass(frozen=True)
class TritonConfig:
    max_batch_size: int
    inputs: tuple[TensorConfig, ...]
    outputs: tuple[TensorConfig, ...]
    takes_sequences: bool = False
    supplied: tuple[SuppliedInput, ...] = ()

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> TritonConfig:
        def entries(kind: type, name: str) -> tuple[Any, ...]:
            listed = fields.get(name, ())
            return tuple(
                kind(**{k: tuple(v) if isinstance(v, list) else v for k, v in each.items()}) for each in listed
            )

        inputs, outputs = entries(TensorConfig, "inputs"), entries(TensorConfig, "outputs")
        sequences = fields.get("takes_sequences", False), entries(SuppliedInput, "supplied")
        return cls(fields["max_batch_size"], inputs, outputs, *sequences)

    def supplied_inputs(
        self, ports: Sequence[TensorSpec], sequence_id: int | str, *, start: bool, end: bool
    ) -> dict[str, Datum]:
        """For one request of a sequence, which as in Triton has one row."""
        dtypes, flags = {port.name: port.dtype for port in ports}, {"start": start, "ready": True, "end": end}
        inputs: dict[str, Datum] = {}
        for each in self.supplied:
            dtype, shape = dtypes[each.port], (1,) * (self.max_batch_size > 0) + each.dims
            if each.kind != "state":
                value = sequence_id if each.kind == "corrid" else each.values[flags[each.kind]]
                inputs[each.port] = read_tensor(each.port, value, dtype).reshape(shape)
            elif start:
                inputs[each.port] = np.full(shape, "" if dtype == "string" else 0, DTYPES[dtype])
        return inputs

    def client_ports(self, tensors: Sequence[TensorConfig], ports: Sequence[TensorSpec]) -> list[TensorSpec]:
        """The model's inputs or outputs under the config's names and shapes."""
        by_name, batch = {port.name: port for port in ports}, ("batch",) if self.max_batch_size else ()
        return [
            replace(by_name[each.port], name=each.name, shape=(*batch, *(None if n == FREE else n for n in each.dims)))
            for each in tensors
        ]

    def model_shape(self, tensor: TensorConfig, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape in which the model gets an input that the client sends in `shape`."""
        if tensor.allow_ragged_batch:
            return (math.prod(shape),)
        if tensor.reshape is None:
            return tuple(shape)
        return reshaped(shape, tensor.dims, tensor.reshape, self.max_batch_size > 0)

    def check(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
        """Raises unless the config fits a model with these inputs and outputs."""
        outputs = [port.as_tensor() for port in outputs]
        if self.max_batch_size < 0:
            raise _mismatch("max_batch_size is negative")
        for side, tensors, ports in (("input", self.inputs, inputs), ("output", self.outputs, outputs)):
            if len({each.name for each in tensors}) < len(tensors):
                raise _mismatch(f"two {side}s have the same name")
            for each in tensors:
                self._check_tensor(side, each, {port.name: port for port in ports})
        for entry in self.supplied:
            self._check_tensor("input", TensorConfig(entry.port, entry.port, entry.dims), {p.name: p for p in inputs})
            is_control = entry.kind in ("start", "ready", "end", "corrid") and (entry.dims, len(entry.values)) == (
                (1,),
                2,
            )
            is_state = entry.kind == "state" and min(entry.dims, default=0) >= 0
            if not (is_control or is_state) or math.prod(entry.dims) > _MAX_SUPPLIED_ELEMENTS:
                raise _mismatch(f"{excerpt(entry.port)} is neither a control nor a state of a fixed, moderate size")
        fed = [*(each.port for each in self.inputs), *(each.port for each in self.supplied)]
        if faulty := [port for port in inputs if fed.count(port.name) not in (1, not port.optional)]:
            raise _mismatch(f"it must list the model's input {faulty[0]} once")
        if not self.outputs:
            raise _mismatch("it has no output")

    def _check_tensor(self, side: str, tensor: TensorConfig, ports: Mapping[str, TensorSpec]) -> None:
        what = f"{side} {excerpt(tensor.name)}"
        if (port := ports.get(tensor.port)) is None:
            raise _mismatch(f"{what} is none of the model's, which are {', '.join(map(str, ports.values()))}")
        if port.kind != "tensor":
            raise _mismatch(f"{what} is a {port.kind}, and not a tensor")
        if min((*tensor.dims, *(tensor.reshape or ())), default=0) < FREE:
            raise _mismatch(f"{what} has a size below -1")
        if tensor.reshape is not None and _fixed_products(tensor.dims) != _fixed_products(tensor.reshape):
            raise _mismatch(f"the dims and the reshape of {what} differ in size")
        if port.shape is None or (side == "output" and tensor.reshape is None):
            return  # Triton's PyTorch back end returns such an output in whatever shape it has
        shape = (FREE,) * (self.max_batch_size > 0) + (tensor.dims if tensor.reshape is None else tensor.reshape)
        shape = (FREE,) if tensor.allow_ragged_batch else shape
        if len(shape) != len(port.shape) or any(
            isinstance(axis, int) and size not in (FREE, axis) for size, axis in zip(shape, port.shape, strict=True)
        ):
            raise _mismatch(f"{what} has the shape {show_shape(shape)}, and the model's is {show_shape(port.shape)}")


def reshaped(shape: Sequence[int], source: Sequence[int], target: Sequence[int], batches: bool) -> tuple[int, ...]:
    """Fills the free axes of `target`, in order, with the sizes that `shape` has at the free axes of `source`."""
    free = (size for size, axis in zip(shape[batches:], source, strict=True) if axis == FREE)
    return (*shape[:batches], *(next(free) if axis == FREE else axis for axis in target))


def _fixed_products(dims: Sequence[int]) -> list[int]:
    """The number of elements before, between and after the free axes."""
    products = [1]
    for size in dims:
        if size == FREE:
            products.append(1)
        else:
            products[-1] *= size
    return products


def _mismatch(reason: str) -> GraphferryError:
    return GraphferryError(Code.INVALID_MODEL, f"The Triton config does not fit the model: {reason}.")
