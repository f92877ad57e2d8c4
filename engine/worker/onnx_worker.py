"""The worker program of the ONNX Runtime and OpenVINO backends. One worker holds many models."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

from engine.backends.base import ModelSession, SessionConfig
from engine.backends.onnxruntime.cuda_session import CudaSession
from engine.backends.onnxruntime.optimised_cache import WINOGRAD_GRAPH, load_from_cache
from engine.backends.onnxruntime.ragged_session import RaggedSession
from engine.backends.onnxruntime.session import OnnxFiles, Session, check_device
from engine.backends.openvino.session import open_openvino
from engine.errors import GraphferryError
from engine.worker.loop import serve

_SPIN_MICROSECONDS = 1000
"""Threads spin this long for a client's next request, since a virtual machine's core is slow to wake from sleep."""


def open_session(files: dict[str, int], config: SessionConfig) -> ModelSession:
    return open_openvino(files, config, _open_onnx) if "openvino" in files else _open_onnx(files, config)


def _open_onnx(files: dict[str, int], config: SessionConfig) -> Session | RaggedSession | CudaSession:
    weights = _opened(files["weights"]) if "weights" in files else None
    if config.device != "cpu":
        corrected = _opened(files["cuda"]) if "cuda" in files else None
        return CudaSession(_opened(files["graph"]), weights, config, corrected)
    session = _cpu_session(files, weights, config)
    stages_folder = files.get("prepared_folder") if config.has_stages else None
    return RaggedSession(session, stages_folder, config.threads) if config.ragged else session


def _cpu_session(files: dict[str, int], weights: BinaryIO | None, config: SessionConfig) -> Session:
    """It prefers the Winograd graph, then the optimised cache, then the fused graph, then the plain one."""
    if "prepared" in files:

        def configure(options: Any) -> None:
            _for_serving(options)
            load_from_cache(options, files["prepared_folder"])

        if config.threads == 1:
            beside = partial(os.open, dir_fd=files["prepared_folder"])
            with suppress(OSError, GraphferryError), open(WINOGRAD_GRAPH, "rb", opener=beside) as winograd:
                return Session(winograd.read(), "cpu", 1, optimise=False, configure=configure)
        with suppress(GraphferryError):
            return Session(
                _opened(files["prepared"]).read(), "cpu", config.threads, optimise=False, configure=configure
            )
    graph = _opened(files.get("served", files["graph"])).read()
    return Session(OnnxFiles(graph, weights), "cpu", config.threads, configure=_for_serving)


def _opened(descriptor: int) -> BinaryIO:
    return os.fdopen(descriptor, "rb", closefd=False)


def _for_serving(options: Any) -> None:
    options.enable_cpu_mem_arena = False  # each session's arena would keep the memory of its largest request
    options.add_session_config_entry("session.force_spinning_stop", "0")
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))


if __name__ == "__main__":
    serve(open_session, check_device)
