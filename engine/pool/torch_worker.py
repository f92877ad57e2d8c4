"""A PyTorch worker, which holds one model."""

from __future__ import annotations

import os
from typing import NoReturn

import orjson

from engine.pool.lanes import work
from engine.runtimes.gpu.torch_session import TunedTorchSession
from engine.runtimes.pytorch import TorchSession, reseed
from engine.runtimes.setup import Setup


def open_session(files: dict[str, int], setup: Setup) -> TorchSession:
    """The roles are `source` and `description`."""
    source, description = (os.fdopen(files[role], "rb", closefd=False) for role in ("source", "description"))
    kind = TorchSession if setup.device == "cpu" else TunedTorchSession
    return kind(source, orjson.loads(description.read()), setup)


def main() -> NoReturn:
    """In a fork of engine/pool/torch_forkserver.py."""
    reseed()
    work(open_session)
