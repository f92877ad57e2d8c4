import pytest

from engine.doctor import examine
from tests.support.gpu import unsupported_reason


@pytest.mark.parametrize(("device", "lack", "outcome"), [("cpu", "ok", "ok"), ("auto", "warning", "ok"), ("cuda", "failed", "failed")])  # fmt: skip
def test_a_missing_gpu_matters_as_much_as_it_was_asked_for(device, lack, outcome):
    if not (unsupported_reason("onnxruntime", "cuda:0") or "").startswith("There is no usable GPU"):
        pytest.skip("This machine has a GPU.")
    findings = {finding.topic: finding for finding in examine(device)}
    assert list(findings) == ["driver", "libraries", "ONNX Runtime", "PyTorch", "will use"]
    assert (findings["driver"].status, findings["will use"].status) == (lack, outcome)
    assert "CPUExecutionProvider" in findings["ONNX Runtime"].detail
    assert ("on cpu" in findings["will use"].detail) == (outcome == "ok")
    assert all(bool(finding.remedy) == (finding.status != "ok") for finding in findings.values())
