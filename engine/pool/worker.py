"""An ONNX Runtime worker, which holds many models."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

from engine.errors import GraphferryError
from engine.pool.lanes import work
from engine.runtimes.gpu.onnx_session import BoundSession
from engine.runtimes.onnx_runtime import OnnxFiles, Session, prove
from engine.runtimes.prepared import TILED_GRAPH, use_prepared
from engine.runtimes.setup import Setup


def open_session(files: dict[str, int], setup: Setup) -> Session | BoundSession:
    """The roles are `graph` and `weights`, and for the CPU `served` and `prepared`, which are quicker."""
    weights = _opened(files["weights"]) if "weights" in files else None
    if setup.device != "cpu":
        return BoundSession(_opened(files["graph"]), weights, setup)
    if "prepared" in files:

        def configure(options: Any) -> None:
            _without_arena(options)
            use_prepared(options, files["prepared_folder"])

        if setup.threads == 1:
            beside = partial(os.open, dir_fd=files["prepared_folder"])
            with suppress(OSError, GraphferryError), open(TILED_GRAPH, "rb", opener=beside) as tiled:
                return Session(tiled.read(), "cpu", 1, optimise=False, configure=configure)
        with suppress(GraphferryError):
            return Session(_opened(files["prepared"]).read(), "cpu", setup.threads, optimise=False, configure=configure)
    graph = _opened(files.get("served", files["graph"])).read()
    return Session(OnnxFiles(graph, weights), "cpu", setup.threads, configure=_without_arena)


def _opened(descriptor: int) -> BinaryIO:
    return os.fdopen(descriptor, "rb", closefd=False)


def _without_arena(options: Any) -> None:
    """Each session's own arena would keep the memory of its largest request for good."""
    options.enable_cpu_mem_arena = False


if __name__ == "__main__":
    work(open_session, prove)
