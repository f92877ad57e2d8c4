"""`make test-gpu`: each runtime on CUDA against PyTorch on the CPU. `DEVICE=cpu` runs the same without a GPU."""

import os

import pytest
import torch

from tests.support.gpu import RUNTIMES, unsupported_reason


@pytest.fixture(scope="session")
def device():
    name = os.environ.get("TEST_DEVICE") or "cuda"
    return "cuda:0" if name == "cuda" else name


@pytest.fixture(scope="session", params=RUNTIMES)
def runtime(request, device):
    if reason := unsupported_reason(request.param, device):
        pytest.skip(f"{request.param}: {reason}")
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
