"""The audit of ONNX Runtime's kernels, on the device."""

import pytest

from benchmarks.gpu.harness import obstacle
from tests.kernels.audit import check
from tests.kernels.table import ROWS


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.label(""))
def test_it_is_right_on_the_device(device, row):
    if reason := obstacle("onnxruntime", device):
        pytest.skip(f"onnxruntime: {reason}")
    for dtype in row.allowed():
        check(row, dtype, device)
