import signal

import pytest
import torch

from tests.support.models import mlp_file
from tests.support.service import serving, succeeded

torch.set_num_threads(1)  # on tensors this small, a second thread only spins
# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def service():
    with serving(
        "--device", "cpu", "--workers", "2", "--converter-idle", "600", "--max-body-mb", "4", "--max-upload-mb", "16"
    ) as running:
        yield running


@pytest.fixture(scope="session")
def mlp(service):
    """Four features in, three out, stored as `mlp`."""
    return succeeded(service.convert(mlp_file(), name="mlp"))
