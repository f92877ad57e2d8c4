"""A PyTorch worker, which holds one model."""

from __future__ import annotations

import os
from typing import NoReturn

import orjson

from engine.backends.pytorch.cuda_session import TunedTorchSession
from engine.backends.pytorch.session import TorchSession, reseed
from engine.backends.setup import Setup
from engine.worker.loop import work


def open_session(files: dict[str, int], setup: Setup) -> TorchSession:
    """The roles are `source` and `description`."""
    source, description = (os.fdopen(files[role], "rb", closefd=False) for role in ("source", "description"))
    kind = TorchSession if setup.device == "cpu" else TunedTorchSession
    return kind(source, orjson.loads(description.read()), setup)


def main() -> NoReturn:
    """In a fork of engine/worker/torch_forkserver.py."""
    reseed()
    work(open_session)
