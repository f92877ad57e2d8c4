"""The audit of ONNX Runtime's kernels, on the device."""

import pytest

from tests.engine.passes.kernels.audit import check
from tests.engine.passes.kernels.table import ROWS
from tests.support.gpu import unsupported_reason


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.label(""))
def test_it_is_right_on_the_device(device, row):
    if reason := unsupported_reason("onnxruntime", device):
        pytest.skip(f"onnxruntime: {reason}")
    for dtype in row.allowed():
        check(row, dtype, device)
