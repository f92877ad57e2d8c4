"""The server's settings. Each is a flag and a `GRAPHFERRY_*` variable."""

from __future__ import annotations

import os
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from engine.settings import EngineSettings, integer, on_or_off, setting

_DATA_DIR = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "graphferry"


def _comma_separated(text: str) -> tuple[str, ...]:
    if not (items := tuple(filter(None, map(str.strip, text.split(","))))):
        raise ArgumentTypeError("expected a value, but it is empty")
    return items


class _Extend(Action):
    """Like argparse's own, but the first use of the flag replaces the environment variable's value."""

    def __call__(self, _: ArgumentParser, namespace: Namespace, values: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if earlier is self.default else earlier + values)


def _list_setting(meaning: str) -> Any:
    return setting((), _comma_separated, f"{meaning}; repeat it, or separate several by commas", action=_Extend)


def _bool_setting(meaning: str) -> Any:
    return setting(False, on_or_off, meaning, nargs="?", const=True, metavar="on|off")


@dataclass(frozen=True)
class HttpLimits:
    """The settings that every frontend process needs. None is secret."""

    max_body_mb: int = setting(128, integer(1), "largest JSON request, or set of inputs")
    max_tensor_mb: int = setting(1024, integer(1), "largest input tensor, in the model's dtype")
    max_json_depth: int = setting(64, integer(8, 512), "deepest nesting of a request's JSON")
    max_header_kb: int = setting(64, integer(1), "largest URL and headers of a request")
    max_connections: int = setting(10000, integer(1), "most open connections of one frontend")
    max_buffered_mb: int = setting(2048, integer(1), "most body data that one frontend holds")
    header_timeout: int = setting(10, integer(1), "seconds that a request's headers may take")
    body_timeout: int = setting(30, integer(1), "seconds that a body or a reply may stall")
    min_bytes_per_second: int = setting(100, integer(1), "a slower client is stalling")
    log_requests: int = setting(100, integer(0), "successes, and failures, logged each second")


@dataclass(frozen=True, repr=False)  # it holds keys
class Settings(EngineSettings, HttpLimits):
    host: str = setting("127.0.0.1", str, "address to listen on")
    port: int = setting(8000, integer(0, 65535), "port to listen on; 0 picks a free one")
    grpc_port: int | None = setting(None, integer(0, 65535), "port for gRPC, which is off without one")
    data_dir: Path = setting(_DATA_DIR, Path, "where models are stored")  # noqa: RUF009
    api_key: tuple[str, ...] = _list_setting("a key that may do everything")
    api_key_file: Path | None = setting(None, Path, "a file of such keys, one a line")  # noqa: RUF009
    infer_key: tuple[str, ...] = _list_setting("a key that may only run stored models")
    infer_key_file: Path | None = setting(None, Path, "a file of such keys, one a line")  # noqa: RUF009
    make_key: bool = _bool_setting("without --api-key, make one at the first start and print it once")
    allow_anonymous: bool = _bool_setting("listen beyond loopback without a key")
    allow_unconfined: bool = _bool_setting("listen beyond loopback even if models cannot be confined")
    allowed_hosts: tuple[str, ...] = _list_setting("a further host name to answer to, such as a proxy's")
    allowed_origins: tuple[str, ...] = _list_setting("the origin under which a proxy publishes this server")
    fronts: int | None = setting(None, integer(1), "processes that speak HTTP; by default one for every 4 cores")
    max_upload_mb: int = setting(16384, integer(1), "largest multipart request")
    max_form_parts: int = setting(256, integer(2), "most parts in a multipart request")

    @property
    def http_limits(self) -> HttpLimits:
        return HttpLimits(**{entry.name: getattr(self, entry.name) for entry in fields(HttpLimits)})


def add_flags(parser: _ActionsContainer, only: Collection[str] = (), *, hidden: bool = False) -> None:
    own_first = sorted(fields(Settings), key=lambda entry: entry.name not in Settings.__annotations__)
    for entry in (entry for entry in own_first if entry.name in only or not only):
        variable = f"GRAPHFERRY_{entry.name.upper()}"
        default = "" if entry.default in (None, ()) else f"default: {entry.default}; "
        parser.add_argument(
            f"--{entry.name.replace('_', '-')}",
            type=entry.metadata["parse"],
            default=os.environ.get(variable) or entry.default,
            help=SUPPRESS if hidden else f"{entry.metadata['meaning']} ({default}{variable})".replace("%", "%%"),
            **entry.metadata["flag_options"],
        )
