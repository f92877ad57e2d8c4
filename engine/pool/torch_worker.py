"""A PyTorch worker, which holds one model."""

from __future__ import annotations

import os
import warnings

import orjson

from engine.pool.lanes import work
from engine.runtimes.gpu.torch_session import TunedTorchSession
from engine.runtimes.pytorch import TorchSession
from engine.runtimes.setup import Setup


def open_session(files: dict[str, int], setup: Setup) -> TorchSession:
    """The roles are `source` and `description`."""
    source, description = (os.fdopen(files[role], "rb", closefd=False) for role in ("source", "description"))
    kind = TorchSession if setup.device == "cpu" else TunedTorchSession
    return kind(source, orjson.loads(description.read()), setup)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # PyTorch's deprecation notices are not the operator's to act on
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a model may print
    work(open_session)
