"""The engine's settings. Each is declared once, with its default, its parser and the help text of its flag.

`app.settings.Settings` adds those of the HTTP server. These hold no secret, so sandboxed processes get them whole.
"""

from __future__ import annotations

import json
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from engine.resources import usable_memory

RAY_AUTO = "auto"
"""As `--ray`, it means the cluster that this machine's Ray node belongs to."""
_RAY_PORT = 6379
_RAY_ADDRESS = re.compile(r"([A-Za-z0-9][\w.-]*|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?")
_DEVICE = re.compile(r"auto|cpu|cuda(:\d+(,\d+)*)?")
_MIN_DEFAULT_MEMORY = 4 << 30
"""The memory limit counts address space that is never touched, such as most of each thread's stack."""


def setting(default: Any, parse: Callable[[str], Any], meaning: str, **flag_options: Any) -> Any:
    """Declares a setting. `flag_options` go to argparse's `add_argument`."""
    return field(default=default, metadata={"parse": parse, "meaning": meaning, "flag_options": flag_options})


def integer(low: int, high: int = 2**31) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not low <= int(text) <= high:
            raise ArgumentTypeError(
                f"expected a whole number from {low}{f' to {high}' if high < 2**31 else ' up'}, got {text!r}"
            )
        return int(text)

    return parse


def on_or_off(text: str) -> bool:
    if (word := text.strip().lower()) not in ("on", "true", "1", "off", "false", "0"):
        raise ArgumentTypeError(f"expected on or off, got {text!r}")
    return word in ("on", "true", "1")


def _device(text: str) -> str:
    device = text.replace(" ", "").lower()
    if not _DEVICE.fullmatch(device):
        raise ArgumentTypeError(f"expected auto, cpu, cuda or a list such as cuda:0,1, got {text!r}")
    return device


def parse_ray_address(text: str) -> str:
    """`auto` or `HOST:PORT`."""
    address = text.strip().rstrip("/")
    if address.lower() == RAY_AUTO:
        return RAY_AUTO
    match = _RAY_ADDRESS.fullmatch(address)
    # To Ray, `local` means starting a cluster, with all of its defaults.
    if not match or address.lower() == "local" or not 0 < (port := int(match[2] or _RAY_PORT)) < 2**16:
        raise ArgumentTypeError(
            f"expected auto, or HOST:PORT as `ray start --address` takes it (not Ray Client's ray:// or the "
            f"dashboard's http:// address), got {text!r}"
        )
    return f"{match[1]}:{port}"


@dataclass(frozen=True)
class EngineSettings:
    # Workers
    device: str = setting("auto", _device, "auto, cpu, cuda, or a list such as cuda:0,1")
    workers: int | None = setting(None, integer(1), "worker processes; by default one for each GPU, or for each core")
    torch_workers: int | None = setting(None, integer(1), "most PyTorch workers; by default, all that fit in memory")
    torch_idle: int = setting(300, integer(1), "idle seconds after which a PyTorch worker leaves")
    run_timeout: int = setting(300, integer(1), "seconds that one inference may take")
    max_output_mb: int = setting(1024, integer(1), "largest result of one inference, as tensors")
    quarantine_after: int = setting(3, integer(1), "ended workers that set a model aside")
    quarantine_seconds: int = setting(300, integer(1), "seconds that it stays aside")

    # Loaded models
    memory_mb: int | None = setting(None, integer(1), "memory for loaded models; by default half of what there is")
    gpu_memory_mb: int | None = setting(None, integer(1), "GPU memory for one worker; by default 90% of what is free")
    cache_mb: int | None = setting(None, integer(1), "size of the models that a worker keeps loaded; 4096 on the CPU")

    # The inference queue
    max_queue: int = setting(1024, integer(1), "most requests that wait for a worker")
    max_queue_mb: int = setting(1024, integer(1), "most tensor data that waits for a worker")
    max_queue_seconds: int = setting(5, integer(1), "most work that waits for one model")
    queue_timeout: int = setting(600, integer(1), "seconds that a request may wait for a worker")

    # Sequences
    max_sequences: int = setting(4096, integer(1), "most open sequences")
    max_sequence_mb: int = setting(4096, integer(1), "most state that all open sequences hold")
    sequence_idle: int = setting(60, integer(1), "idle seconds after which a sequence is lost")

    # Conversions
    conversions: int = setting(2, integer(1), "conversions that run at once; others wait")
    max_conversion_queue: int = setting(64, integer(0), "most conversions that wait for their turn")
    convert_timeout: int = setting(900, integer(1), "seconds that one conversion may take")
    converter_idle: int = setting(15, integer(1), "idle seconds after which the converter frees its memory")
    max_jobs: int = setting(64, integer(1), "most unfinished jobs")
    keep_jobs: int = setting(86400, integer(1), "seconds for which a finished job is kept")

    # The store
    max_store_mb: int | None = setting(None, integer(1), "total size of the stored models; by default the disk's")
    data_dir: Path | None = None
    """Sandboxed processes cannot read it, even if it is inside a library folder that they can read."""

    # The sandbox, and limits on uploads
    confine: bool = setting(True, on_or_off, "on or off: whether converters and workers are confined")
    process_memory_mb: int | None = setting(
        None, integer(1), "memory for one converter or worker; by default three quarters of what there is"
    )
    max_build_mb: int = setting(65536, integer(1), "most that one conversion may write")
    max_expanded_mb: int = setting(8192, integer(1), "most that a compressed upload may expand to")
    max_entries: int = setting(50_000, integer(1), "most entries in an uploaded archive")
    max_nodes: int = setting(250_000, integer(1), "most nodes in an uploaded model")
    max_nesting: int = setting(50, integer(1), "deepest nesting of a model's branches and loops")
    max_megapixels: int = setting(64, integer(1), "largest image in a request, in millions of pixels")

    # Ray
    ray: str | None = setting(
        None, parse_ray_address, "HOST:PORT of a Ray cluster's head, or auto, to work on its nodes"
    )
    ray_cache_mb: int = setting(20480, integer(1), "disk for the models that each Ray node keeps")
    ray_idle: int = setting(600, integer(1), "idle seconds after which a Ray node is left to the autoscaler")

    @property
    def process_memory(self) -> int:
        """The memory limit of one converter or worker, in bytes."""
        if self.process_memory_mb:
            return self.process_memory_mb << 20
        return max(usable_memory() * 3 // 4, _MIN_DEFAULT_MEMORY)

    def to_json(self) -> str:
        """For a child process. A subclass's own settings, which may be secret, are left out."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(EngineSettings)}
        return json.dumps(values, default=lambda path: str(path.expanduser().resolve()))

    @staticmethod
    def from_json(text: str) -> EngineSettings:
        values = json.loads(text)
        return EngineSettings(**values | {"data_dir": values["data_dir"] and Path(values["data_dir"])})
