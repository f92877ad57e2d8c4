"""An ONNX Runtime worker, which holds many models."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

from engine.backends.onnxruntime.cuda_session import BoundSession
from engine.backends.onnxruntime.optimised_cache import WINOGRAD_GRAPH, load_from_cache
from engine.backends.onnxruntime.session import OnnxFiles, Session, prove
from engine.backends.setup import Setup
from engine.errors import GraphferryError
from engine.worker.loop import work

_AWAKE_MICROSECONDS = 1000
"""Threads wait this long for a client's next request. A virtual machine's core comes back from sleep much slower."""


def open_session(files: dict[str, int], setup: Setup) -> Session | BoundSession:
    """The roles are `graph` and `weights`, and for the CPU `served` and `prepared`, which are quicker."""
    weights = _opened(files["weights"]) if "weights" in files else None
    if setup.device != "cpu":
        return BoundSession(_opened(files["graph"]), weights, setup)
    if "prepared" in files:

        def configure(options: Any) -> None:
            _for_serving(options)
            load_from_cache(options, files["prepared_folder"])

        if setup.threads == 1:
            beside = partial(os.open, dir_fd=files["prepared_folder"])
            with suppress(OSError, GraphferryError), open(WINOGRAD_GRAPH, "rb", opener=beside) as tiled:
                return Session(tiled.read(), "cpu", 1, optimise=False, configure=configure)
        with suppress(GraphferryError):
            return Session(_opened(files["prepared"]).read(), "cpu", setup.threads, optimise=False, configure=configure)
    graph = _opened(files.get("served", files["graph"])).read()
    return Session(OnnxFiles(graph, weights), "cpu", setup.threads, configure=_for_serving)


def _opened(descriptor: int) -> BinaryIO:
    return os.fdopen(descriptor, "rb", closefd=False)


def _for_serving(options: Any) -> None:
    options.enable_cpu_mem_arena = False  # each session's own would keep the memory of its largest request for good
    options.add_session_config_entry("session.force_spinning_stop", "0")
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_AWAKE_MICROSECONDS))


if __name__ == "__main__":
    work(open_session, prove)
