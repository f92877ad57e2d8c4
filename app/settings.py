"""The server's settings. Each is a flag and a `GRAPHFERRY_*` variable."""

from __future__ import annotations

import os
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from app.front_config import FrontConfig
from engine.cluster.address import parse_address
from engine.confine.policy import Policy
from engine.pool.config import PoolConfig
from engine.pool.devices import DEVICE_PATTERN


def _whole(low: int, high: int = 2**31) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not low <= int(text) <= high:
            raise ArgumentTypeError(
                f"expected a whole number from {low}{f' to {high}' if high < 2**31 else ' up'}, got {text!r}"
            )
        return int(text)

    return parse


def _device(text: str) -> str:
    device = text.replace(" ", "").lower()
    if not DEVICE_PATTERN.fullmatch(device):
        raise ArgumentTypeError(f"expected auto, cpu, cuda or a list such as cuda:0,1, got {text!r}")
    return device


def _on_or_off(text: str) -> bool:
    if (word := text.strip().lower()) not in ("on", "true", "1", "off", "false", "0"):
        raise ArgumentTypeError(f"expected on or off, got {text!r}")
    return word in ("on", "true", "1")


def _items(text: str) -> tuple[str, ...]:
    if not (items := tuple(filter(None, map(str.strip, text.split(","))))):
        raise ArgumentTypeError("expected a value, but it is empty")
    return items


class _Extend(Action):
    """Like argparse's own, but the first flag replaces what the variable gave."""

    def __call__(self, _: ArgumentParser, namespace: Namespace, values: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if earlier is self.default else earlier + values)


def _setting(default: Any, parse: Callable[[str], Any], meaning: str, **argparses: Any) -> Any:
    return field(default=default, metadata={"parse": parse, "meaning": meaning, "argparses": argparses})


def _several(meaning: str) -> Any:
    return _setting((), _items, f"{meaning}; repeat it, or separate several by commas", action=_Extend)


def _switch(meaning: str) -> Any:
    return _setting(False, _on_or_off, meaning, nargs="?", const=True, metavar="on|off")


_Part = TypeVar("_Part", Policy, FrontConfig, PoolConfig)
_DATA_DIR = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "graphferry"


@dataclass(frozen=True, repr=False)  # it holds keys
class Settings:
    host: str = _setting("127.0.0.1", str, "address to listen on")
    port: int = _setting(8000, _whole(0, 65535), "port to listen on; 0 picks a free one")
    data_dir: Path = _setting(_DATA_DIR, Path, "where models are stored")  # noqa: RUF009
    api_key: tuple[str, ...] = _several("a key that may do everything")
    api_key_file: Path | None = _setting(None, Path, "a file of such keys, one a line")  # noqa: RUF009
    infer_key: tuple[str, ...] = _several("a key that may only run stored models")
    infer_key_file: Path | None = _setting(None, Path, "a file of such keys, one a line")  # noqa: RUF009
    make_key: bool = _switch("without --api-key, make one at the first start and print it once")
    allow_anonymous: bool = _switch("listen beyond loopback without a key")
    allow_unconfined: bool = _switch("listen beyond loopback even if models cannot be confined")
    allowed_hosts: tuple[str, ...] = _several("a further host name to answer to, such as a proxy's")
    allowed_origins: tuple[str, ...] = _several("the origin under which a proxy publishes this server")
    device: str = _setting(PoolConfig.device, _device, "auto, cpu, cuda, or a list such as cuda:0,1")
    workers: int | None = _setting(None, _whole(1), "worker processes; by default one for each GPU, or for each core")
    fronts: int | None = _setting(None, _whole(1), "processes that speak HTTP; by default one for every 4 cores")
    max_upload_mb: int = _setting(16384, _whole(1), "largest multipart request")
    max_form_parts: int = _setting(256, _whole(2), "most parts in one")
    max_body_mb: int = _setting(FrontConfig.max_body_mb, _whole(1), "largest JSON request, or set of inputs")
    max_tensor_mb: int = _setting(FrontConfig.max_tensor_mb, _whole(1), "largest input tensor, in the model's dtype")
    max_json_depth: int = _setting(FrontConfig.max_json_depth, _whole(8, 512), "deepest nesting of a request's JSON")
    max_header_kb: int = _setting(FrontConfig.max_header_kb, _whole(1), "largest URL and headers of a request")
    max_connections: int = _setting(FrontConfig.max_connections, _whole(1), "most open connections of one front")
    max_buffered_mb: int = _setting(FrontConfig.max_buffered_mb, _whole(1), "most body data that one front holds")
    header_timeout: int = _setting(FrontConfig.header_timeout, _whole(1), "seconds that a request's headers may take")
    body_timeout: int = _setting(FrontConfig.body_timeout, _whole(1), "seconds that a body or a reply may stall")
    min_bytes_per_second: int = _setting(FrontConfig.min_bytes_per_second, _whole(1), "a slower client is stalling")
    log_requests: int = _setting(FrontConfig.log_requests, _whole(0), "successes, and failures, logged each second")
    max_queue: int = _setting(PoolConfig.max_queue, _whole(1), "most requests that wait for a worker")
    max_queue_mb: int = _setting(PoolConfig.max_queue_mb, _whole(1), "most tensor data that waits for a worker")
    max_queue_seconds: int = _setting(PoolConfig.max_queue_seconds, _whole(1), "most work that waits for one model")
    queue_timeout: int = _setting(PoolConfig.queue_timeout, _whole(1), "seconds that a request may wait for a worker")
    memory_mb: int | None = _setting(None, _whole(1), "memory for loaded models; by default half of what there is")
    gpu_memory_mb: int | None = _setting(None, _whole(1), "GPU memory for one worker; by default 90% of what is free")
    cache_mb: int | None = _setting(None, _whole(1), "size of the models that a worker keeps loaded; 4096 on the CPU")
    max_output_mb: int = _setting(PoolConfig.max_output_mb, _whole(1), "largest result of one inference, as tensors")
    quarantine_after: int = _setting(PoolConfig.quarantine_after, _whole(1), "ended workers that set a model aside")
    quarantine_seconds: int = _setting(PoolConfig.quarantine_seconds, _whole(1), "seconds that it stays aside")
    torch_workers: int | None = _setting(None, _whole(1), "most PyTorch workers; by default, all that fit in memory")
    torch_idle: int = _setting(PoolConfig.torch_idle, _whole(1), "idle seconds after which a PyTorch worker leaves")
    run_timeout: int = _setting(PoolConfig.run_timeout, _whole(1), "seconds that one inference may take")
    conversions: int = _setting(2, _whole(1), "conversions that run at once; others wait")
    convert_timeout: int = _setting(900, _whole(1), "seconds that one conversion may take")
    max_jobs: int = _setting(64, _whole(1), "most unfinished jobs")
    keep_jobs: int = _setting(86400, _whole(1), "seconds for which a finished job is kept")
    converter_idle: int = _setting(15, _whole(1), "idle seconds after which the converter frees its memory")
    max_conversion_queue: int = _setting(64, _whole(0), "most conversions that wait for their turn")
    max_store_mb: int | None = _setting(None, _whole(1), "total size of the stored models; by default the disk's")
    confine: bool = _setting(True, _on_or_off, "on or off: whether converters and workers are confined")
    process_memory_mb: int | None = _setting(
        None, _whole(1), "memory for one converter or worker; by default three quarters of what there is"
    )
    max_build_mb: int = _setting(Policy.max_build_mb, _whole(1), "most that one conversion may write")
    max_expanded_mb: int = _setting(Policy.max_expanded_mb, _whole(1), "most that a compressed upload may expand to")
    max_entries: int = _setting(Policy.max_entries, _whole(1), "most entries in an uploaded archive")
    max_nodes: int = _setting(Policy.max_nodes, _whole(1), "most nodes in an uploaded model")
    max_nesting: int = _setting(Policy.max_nesting, _whole(1), "deepest nesting of a model's branches and loops")
    ray: str | None = _setting(None, parse_address, "HOST:PORT of a Ray cluster's head, or auto, to work on its nodes")
    ray_cache_mb: int = _setting(20480, _whole(1), "disk for the models that each Ray node keeps")
    ray_idle: int = _setting(600, _whole(1), "idle seconds after which a Ray node is left to the autoscaler")

    @property
    def policy(self) -> Policy:
        return self._part(Policy)

    @property
    def front(self) -> FrontConfig:
        return self._part(FrontConfig)

    @property
    def pool(self) -> PoolConfig:
        return self._part(PoolConfig)

    def _part(self, kind: type[_Part]) -> _Part:
        return kind(**{entry.name: getattr(self, entry.name) for entry in fields(kind)})


def add_flags(parser: _ActionsContainer, only: Collection[str] = (), *, hidden: bool = False) -> None:
    for entry in (entry for entry in fields(Settings) if entry.name in only or not only):
        variable = f"GRAPHFERRY_{entry.name.upper()}"
        default = "" if entry.default in (None, ()) else f"default: {entry.default}; "
        parser.add_argument(
            f"--{entry.name.replace('_', '-')}",
            type=entry.metadata["parse"],
            default=os.environ.get(variable) or entry.default,
            help=SUPPRESS if hidden else f"{entry.metadata['meaning']} ({default}{variable})".replace("%", "%%"),
            **entry.metadata["argparses"],
        )
