"""Runs a model's original file in PyTorch. Only the workers of that backend import this."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from engine.backends.base import ModelSession, SessionConfig
from engine.backends.failures import device_failure
from engine.errors import Code, GraphferryError, summarise
from engine.importer.interface.interface import PYTORCH_ERRORS
from engine.importer.interface.outputs import pick
from engine.importer.interface.pytree import InputTree
from engine.importer.ir.script import Script
from engine.importer.opening import open_script
from engine.tensors.dtypes import Array
from engine.tensors.ports import Datum, invalid_input
from engine.tensors.torch_arrays import to_array, to_tensor
from engine.torch_private import tree_leaves, tree_map

log = logging.getLogger("graphferry")


class TorchSession(ModelSession):
    """`description` is the stored one, whose `call` says how inputs and outputs map to arguments and results."""

    def __init__(self, source: BinaryIO, description: Mapping[str, Any], config: SessionConfig) -> None:
        call = description["call"]
        file_format = description["source"]["format"]
        self.device = config.device
        if self.device != "cpu" and (reason := _cpu_only_reason(description)):
            log.warning("PyTorch runs a model on the CPU, not on %s, since %s.", self.device, reason)
            self.device = "cpu"
        torch.set_num_threads(config.threads)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = config.tf32
        with explained(self.device):
            if self.device != "cpu":
                _open_gpu(self.device, config.gpu_memory)
            self._script = _open(source, file_format, call["method"], self.device)
        self._slots = list(map(InputTree.from_json, call["arguments"]))
        self._paths: dict[str, list[Any]] = call["outputs"]
        self._state = {path: InputTree.from_json(slot) for path, slot in call["state"].items()}
        self._state_outputs: dict[str, str] = call["state_outputs"]

    def run(self, inputs: Mapping[str, Datum], outputs: Sequence[str] | None = None) -> dict[str, Datum]:
        with explained(self.device):  # a GPU reports a failure late, perhaps only as the results are read
            return self._outputs(*self._call(inputs), outputs)

    def run_keeping(
        self, inputs: Mapping[str, Any], outputs: Sequence[str], kept: Sequence[str]
    ) -> tuple[dict[str, Datum], dict[str, Any]]:
        with explained(self.device):
            found = self._by_name(*self._call(inputs))
            results = {name: tree_map(as_datum, found[name]) for name in outputs}
            return results, {name: tree_map(_as_state, found[name]) for name in kept}

    def _call(self, inputs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The model's result, and its stateful attributes afterwards."""
        script, given = self._script, self._tensors(inputs)
        arguments = self._arguments(given)
        state = {
            path: _filled(slot, given)
            for path, slot in self._state.items()
            if any(leaf.name in given for leaf in slot.leaves())
        }
        with script.attributes.holding(state):
            return script.run(arguments), {path: script.attributes.read(path) for path in self._state}

    def _tensors(self, inputs: Mapping[str, Datum]) -> dict[str, Any]:
        def read(array: Array | Tensor) -> Any:
            if isinstance(array, Tensor):  # a sequence's state. The script runs on copies
                return array
            if array.dtype != object:
                return to_tensor(array).to(self.device)
            return array if array.ndim else array.item()

        return dict(tree_map(read, dict(inputs)))

    def _arguments(self, given: Mapping[str, Any]) -> list[Any]:
        return [_filled(slot, given, a.default) for slot, a in zip(self._slots, self._script.arguments, strict=True)]

    def _outputs(self, result: Any, after: Mapping[str, Any], outputs: Sequence[str] | None) -> dict[str, Datum]:
        found = self._by_name(result, after)
        return {name: tree_map(as_datum, found[name]) for name in outputs or found}

    def _by_name(self, result: Any, after: Mapping[str, Any]) -> dict[str, Any]:
        found = {name: pick(result, path) for name, path in self._paths.items()}
        try:
            carried = {
                name: item for path, slot in self._state.items() for name, item in slot.split(after[path]).items()
            }
        except (KeyError, ValueError):
            carried = {}
        if _count(found) != _count(result) or _count(carried) != _count(after):
            raise GraphferryError(
                Code.MODEL_FAILED,
                "The model gave a result or state with parts that none of its examples gave, and that have no output. "
                "Convert it again with this input as a further example.",
            )
        return found | {output: carried.get(name) for name, output in self._state_outputs.items()}


def reseed() -> None:
    """Call after a fork, or every worker would draw the same random numbers. CUDA seeds its own when it starts."""
    torch.default_generator.seed()


def _cpu_only_reason(description: Mapping[str, Any]) -> str | None:
    if description["source"]["format"] == "pt2":
        return "it is a .pt2 file"
    if any(node["op_type"].startswith("quantized::") for node in description["graph"]["nodes"]):
        return "its quantised kernels exist only for the CPU"
    return None if torch.cuda.is_available() else "this PyTorch cannot use CUDA, as graphferry doctor explains"


def _open_gpu(device: str, memory: int | None) -> None:
    torch.cuda.set_device(device)
    if memory:
        fraction = memory / torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(fraction, 1.0), device)


def _open(source: BinaryIO, file_format: str, method: str, device: str) -> Script:
    try:
        # The descriptor stays open, since weights that a call writes to are read again from the file.
        return open_script(Path(f"/dev/fd/{os.dup(source.fileno())}"), file_format, method, device)
    except GraphferryError as error:
        raise device_failure(error, device) or error from None


def _filled(slot: InputTree, given: Mapping[str, Any], default: Any = None) -> Any:
    try:
        return slot.fill(given, default)
    except KeyError as error:
        raise invalid_input(f"Input {error} is missing, though other parts of the same value are given.") from None


def _count(structure: Any) -> int:
    return sum(leaf is not None for leaf in tree_leaves(structure))


def as_datum(leaf: Any) -> Array:
    """Converts a result to an array. A complex tensor gets a last axis of two, for its real and imaginary parts."""
    if not isinstance(leaf, Tensor):
        return leaf if leaf is None else np.array(leaf, dtype=object)  # type: ignore[return-value]
    dense = (leaf if leaf.layout == torch.strided else leaf.to_dense()).cpu().resolve_conj()
    return to_array(torch.view_as_real(dense) if dense.is_complex() else dense)


def _as_state(leaf: Any) -> Any:
    """A plain tensor stays on its device."""
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not (leaf.is_complex() or leaf.is_quantized):
        return leaf.detach()
    return as_datum(leaf)


@contextmanager
def explained(device: str) -> Iterator[None]:
    """Translates PyTorch's errors into `GraphferryError`."""
    try:
        yield
    except (MemoryError, *PYTORCH_ERRORS) as error:
        raise device_failure(error, device) or GraphferryError(
            Code.MODEL_FAILED,
            f"The model failed: {summarise(error)}. Check the input's sizes and values against the model.",
        ) from None
