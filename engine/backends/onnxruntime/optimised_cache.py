"""Caches a model as ONNX Runtime has optimised it for this CPU, so that no worker repeats that work.

The weights are saved prepacked for the kernels. Sessions map that file, so they load at once and share one copy.
"""

from __future__ import annotations

import hashlib
import platform
import re
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

CACHED_GRAPH = "model.onnx"
WINOGRAD_GRAPH, WINOGRAD_WEIGHTS = "tiled.onnx", "tiles"
"""A second graph that uses Winograd convolutions, and its extra weights. It is faster only on one thread."""
RAGGED_STAGES = "stages"
"""The graph cut into stages, for batches of requests that differ in length. They use the graph's own weights."""


@cache
def cpu_features() -> list[str] | None:
    """The CPU features that select kernels. Others come and go with updates to Linux or the hypervisor."""
    try:
        processor = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return None
    return sorted(set(re.findall(r"\b(?:sse|avx|amx|fma|f16c|asimd|sve|sme|i8mm|bf16|Authentic)\w*", processor)))


def has_vnni() -> bool:
    return bool({"avx512_vnni", "avx_vnni"}.intersection(cpu_features() or ()))


@cache
def cache_folder_name() -> str | None:
    """The cache's folder in a build, which differs by kind of CPU and ONNX Runtime version. None except on Linux."""
    if (features := cpu_features()) is None:
        return None
    versions = [
        each.version for name in ("onnxruntime", "onnxruntime-gpu") for each in metadata.distributions(name=name)
    ]
    return "cpu-" + hashlib.sha256(repr((platform.machine(), features, versions[:1])).encode()).hexdigest()[:12]


def save_to_cache(options: Any, folder: Path) -> None:
    """Sets a session's options so that making it fills `folder`."""
    options.optimized_model_filepath = str(folder / CACHED_GRAPH)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")


def load_from_cache(options: Any, folder: int) -> None:
    """`folder` is a descriptor. Weights passed as a buffer instead would be packed again, into private memory."""
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", f"/proc/self/fd/{folder}")
