"""The last step of a conversion: saves the model as ONNX Runtime optimises it for this CPU."""

from __future__ import annotations

import os
import shutil
from functools import partial
from pathlib import Path

from engine.errors import GraphferryError
from engine.runtimes.onnx_runtime import Session
from engine.runtimes.prepared import PREPARED_GRAPH, prepared_folder, save_prepared, use_prepared
from engine.store.folder import ONNX_FILE, SERVED_FILE, WEIGHTS_FILE

_SIZES = range(1 << 20, 1 << 30)
"""A smaller model loads at once anyway. A larger one would take too much memory and disk."""


def prepare(build: Path) -> None:
    """Where it cannot be done, workers load the plain file."""
    graph = next((path for path in (build / SERVED_FILE, build / ONNX_FILE) if path.exists()), None)
    name = prepared_folder()
    if not name or not graph or graph.stat().st_size not in _SIZES or (build / WEIGHTS_FILE).exists():
        return
    folder = build / name
    try:
        folder.mkdir()
        Session(graph.read_bytes(), threads=1, configure=partial(save_prepared, folder=folder))
        reopen = partial(use_prepared, folder=os.open(folder, os.O_RDONLY))
        Session((folder / PREPARED_GRAPH).read_bytes(), threads=1, optimise=False, configure=reopen)
    except (GraphferryError, OSError):
        shutil.rmtree(folder, ignore_errors=True)
