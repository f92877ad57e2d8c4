"""An inference's reply, as arrays to print or to save."""

from __future__ import annotations

import json
import re
import sys
import zipfile
from collections.abc import Iterator
from typing import IO, Any, Literal

import numpy as np

from app.cli.errors import usage
from app.cli.reports import show_axes
from app.cli.terminal import echo, remark, table
from engine.backends.base import BACKENDS
from engine.tensors.dtypes import Array, name_of
from engine.tensors.json_in import read_tensor

_MAX_SHOWN = 200
_LEAVES_ITS_FOLDER = re.compile(r"^[/\\]|(?:^|[/\\])\.\.[/\\]|\x00")


def report_results(reply: dict[str, Any], values: Literal["none", "some", "all"]) -> None:
    for name, array in _arrays(reply):
        echo((name, "cyan"), f"  {name_of(array.dtype)} {show_axes([*array.shape])}")
        if values != "none":
            threshold = _MAX_SHOWN if values == "some" else sys.maxsize
            for line in np.array2string(_portable(array), threshold=threshold, separator=", ").splitlines():
                echo(line)
    for number, row in enumerate(rows := reply.get("top", ())):
        echo(("top", "cyan"), f" of row {number}" if len(rows) > 1 else "")
        table([[f"{float(each['score']):.4f}", each["label"]] for each in row], indent=2)
    remark(f"Ran with {BACKENDS[reply['runtime']].title} on {reply['device']}")


def save_results(reply: dict[str, Any], suffix: str, file: IO[bytes]) -> None:
    if suffix == ".json":
        file.write(json.dumps(reply).encode())
        return
    arrays = list(_arrays(reply))
    if suffix == ".npy":
        if len(arrays) != 1:
            raise usage(f"A .npy file holds one array, and there are {len(arrays)}. Use .npz, or pick one with --only.")
        np.save(file, _portable(arrays[0][1]))
        return
    with zipfile.ZipFile(file, "w") as archive:  # np.savez takes names as keywords, and has some of its own
        for name, array in arrays:
            member = re.sub(r"[/\\\x00]", "_", name) if _LEAVES_ITS_FOLDER.search(name) else name
            while f"{member}.npy" in archive.namelist():
                member += "_"
            with archive.open(f"{member}.npy", "w", force_zip64=True) as entry:
                np.save(entry, _portable(array))


def _arrays(reply: dict[str, Any]) -> Iterator[tuple[str, Array]]:
    for name, value in reply["outputs"].items():
        yield from _flattened(name, value)


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """The items of a sequence or a map get their index or key after a dot."""
    if isinstance(value, dict) and value.keys() == {"dtype", "shape", "data"} and isinstance(value["shape"], list):
        yield name, read_tensor(name, value, value["dtype"])
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{name}.{key}", item)
    elif value is not None:
        yield name, np.asarray(value)


def _portable(array: Array) -> Array:
    """Casts to a dtype that NumPy can load without ml_dtypes and without a pickle."""
    if array.dtype == object:
        return array.astype(str)
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.float32 if "float" in array.dtype.name else np.int8)
