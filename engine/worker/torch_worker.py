"""The worker program of the PyTorch backend. One worker holds one model."""

from __future__ import annotations

import os
from typing import NoReturn

import orjson

from engine.backends.base import SessionConfig
from engine.backends.pytorch.cuda_session import CudaTorchSession
from engine.backends.pytorch.session import TorchSession, reseed
from engine.worker.loop import serve


def open_session(files: dict[str, int], config: SessionConfig) -> TorchSession:
    source, description = (os.fdopen(files[role], "rb", closefd=False) for role in ("source", "description"))
    kind = TorchSession if config.device == "cpu" else CudaTorchSession
    return kind(source, orjson.loads(description.read()), config)


def main() -> NoReturn:
    """Runs in a fork of engine/worker/torch_forkserver.py."""
    reseed()
    serve(open_session)
