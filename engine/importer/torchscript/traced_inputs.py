"""Reads the shapes and dtypes of the inputs that a file was traced with.

PyTorch's own `_restore_shapes` reads only plain tensors, and fails to load a file that was traced with a list.
"""

from __future__ import annotations

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

_MAX_RECORD_BYTES = 1 << 20


class _ShapeReader(pickle.Unpickler):
    """Builds containers and meta tensors, and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda dtype, _offset, shape, *_: torch.empty(shape, dtype=dtype, device="meta")
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch.jit._pickle":  # these only tag a container with its type
            return lambda value, *_: value
        if module == "torch" and name.endswith("Storage"):
            return torch.serialization.StorageType(name).dtype
        raise pickle.UnpicklingError(name)

    def persistent_load(self, storage: Any) -> Any:
        return storage[1]


def recorded_inputs(path: Path, method: str) -> list[Any]:
    """The traced inputs of `method`, as meta tensors. Empty if the file has no readable record of them."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.partition("/")[2] == "traced_inputs.pkl")
            with archive.open(name) as record:
                return list(_ShapeReader(io.BytesIO(record.read(_MAX_RECORD_BYTES))).load()[method])
    except Exception:  # a damaged pickle can raise almost anything, and the model is usable without the record
        return []
