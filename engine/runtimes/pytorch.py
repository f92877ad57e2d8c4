"""Runs a model's original file in PyTorch. Only the workers of that runtime import this."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from engine.errors import Code, GraphferryError, summarise
from engine.export.interface import PYTORCH_ERRORS
from engine.export.opening import open_script
from engine.export.results import pick
from engine.export.slots import Slot
from engine.tensors.dtypes import Array
from engine.tensors.ports import Datum, invalid_input
from engine.tensors.torch_arrays import to_array, to_tensor
from engine.torch_private import tree_leaves, tree_map


class TorchSession:
    """`description` is the stored one, whose `call` says how inputs and outputs map to arguments and results."""

    def __init__(self, source: BinaryIO, description: Mapping[str, Any], device: str, threads: int) -> None:
        call = description["call"]
        file_format = description["source"]["format"]
        self.device = device if device != "cpu" and file_format != "pt2" and torch.cuda.is_available() else "cpu"
        torch.set_num_threads(threads)
        torch.backends.cudnn.allow_tf32 = False  # it changes answers
        # The descriptor stays open, since weights that a call writes to are read again from the file.
        self._script = open_script(Path(f"/dev/fd/{os.dup(source.fileno())}"), file_format, call["method"], self.device)
        self._slots = list(map(Slot.from_json, call["arguments"]))
        self._paths: dict[str, list[Any]] = call["outputs"]
        self._state = {path: Slot.from_json(slot) for path, slot in call["state"].items()}
        self._state_outputs: dict[str, str] = call["state_outputs"]

    def run(self, inputs: Mapping[str, Datum], outputs: Sequence[str] | None = None) -> dict[str, Datum]:
        script = self._script
        given = tree_map(self._tensor, dict(inputs))
        try:
            arguments = [slot.fill(given, a.default) for slot, a in zip(self._slots, script.arguments, strict=True)]
            sent = {
                path: slot for path, slot in self._state.items() if any(leaf.name in given for leaf in slot.leaves())
            }
            state = {path: slot.fill(given) for path, slot in sent.items()}
        except KeyError as error:
            raise invalid_input(f"Input {error} is missing, though other parts of the same value are given.") from None
        try:
            with script.attributes.holding(state):
                result = script.run(arguments)
                after = {path: script.attributes.read(path) for path in self._state}
        except (MemoryError, *PYTORCH_ERRORS) as error:
            raise _explain(error) from None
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
        found |= {output: carried.get(name) for name, output in self._state_outputs.items()}
        return {name: tree_map(as_datum, found[name]) for name in outputs or found}

    def _tensor(self, array: Any) -> Any:
        return array.item() if array.dtype == object else to_tensor(array).to(self.device)


def _count(structure: Any) -> int:
    return sum(leaf is not None for leaf in tree_leaves(structure))


def as_datum(leaf: Any) -> Array:
    """A complex tensor gets a last axis of two, for its real and imaginary parts."""
    if not isinstance(leaf, Tensor):
        return leaf if leaf is None else np.array(leaf, dtype=object)  # type: ignore[return-value]
    dense = (leaf if leaf.layout == torch.strided else leaf.to_dense()).cpu().resolve_conj()
    return to_array(torch.view_as_real(dense) if dense.is_complex() else dense)


def _explain(error: Exception) -> GraphferryError:
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return GraphferryError(Code.LIMIT_EXCEEDED, "The model ran out of memory on this input. Send a smaller one.")
    return GraphferryError(
        Code.MODEL_FAILED,
        f"The model failed: {summarise(error)}. Check the input's sizes and values against the model.",
    )
