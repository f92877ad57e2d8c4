"""The audit of ONNX Runtime's kernels, on the device."""

import pytest

from engine.errors import GraphferryError
from tests.engine.passes.kernels.audit import check
from tests.engine.passes.kernels.table import ROWS
from tests.gpu.differences import DIFFERENCES, OUT_OF_RANGE, session
from tests.support.gpu import unsupported_reason


@pytest.fixture(autouse=True)
def _needs_onnx_runtime(device):
    if reason := unsupported_reason("onnxruntime", device):
        pytest.skip(f"onnxruntime: {reason}")


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.label(""))
def test_it_is_right_on_the_device(device, row):
    for dtype in row.allowed():
        check(row, dtype, device)


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_known_difference_is_corrected(tmp_path, device, name):
    model, inputs, expected = DIFFERENCES[name]
    assert session(tmp_path, model, device).run(inputs)["y"].tolist() == expected


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_upload_s_index_out_of_range_is_refused(tmp_path, device, name):
    model, valid, expected, *invalid = OUT_OF_RANGE[name]
    on_device = session(tmp_path, model, device)
    for inputs in invalid:
        for _ in range(5):
            assert on_device.run(valid)["y"].tolist() == expected
        with pytest.raises(GraphferryError, match="out of range"):
            on_device.run(inputs)
