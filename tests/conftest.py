import os
import signal

import pytest
import torch

from tests.support.models import mlp_file
from tests.support.service import free_port, serving, succeeded

torch.set_num_threads(1)  # on tensors this small, a second thread only spins
# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tests fork, and no fork uses gRPC. Its clients must not go through a proxy either.
os.environ |= {"GRPC_ENABLE_FORK_SUPPORT": "0", "no_grpc_proxy": "127.0.0.1"}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def service():
    flags = (
        f"--device cpu --workers 2 --converter-idle 600 --max-body-mb 4 --max-upload-mb 16 --grpc-port {free_port()}"
    )
    with serving(*flags.split()) as running:
        yield running


@pytest.fixture(scope="session")
def mlp(service):
    """Four features in, three out, stored as `mlp`."""
    return succeeded(service.convert(mlp_file(), name="mlp"))
