"""torchvision's operators, on values worked out from their definitions. benchmarks/ compares with the library."""

import io
import math

import pytest
import torch
import torch.nn.functional as F

import engine.importer.vision.kernels  # noqa: F401
from tests.support.models import from_source
from tests.support.parity import assert_same, served
from tests.support.service import npz, succeeded

tv = torch.ops.torchvision
RAMP = torch.arange(24.0).reshape(1, 1, 4, 6)


def test_nms_keeps_the_first_of_a_tie_and_every_swapped_box():
    boxes = torch.tensor([[0.0, 0, 10, 1], [0, 0, 10, 1], [10, 1, 0, 0], [0, 0, 3, 1], [5, 0, 10, 1], [0, 0, 0, 0]])
    scores = torch.tensor([1, 1, 2, 0.5, 0.2, math.nan])
    assert tv.nms(boxes, scores, 0.5).tolist() == [5, 2, 0, 3, 4]
    assert tv.nms(boxes, scores, 0.3).tolist() == [5, 2, 0]  # 3 / 10 in float32 is above 0.3


def test_regions_of_a_ramp():
    whole, outside = torch.tensor([[0.0, 0, 0, 6, 4]]), torch.tensor([[0.0, 20, 20, 30, 30]])
    for ratio in (2, -1):
        torch.testing.assert_close(tv.roi_align(RAMP, whole, 1.0, 2, 3, ratio, True), F.avg_pool2d(RAMP, 2))
    assert tv.roi_align(RAMP, torch.tensor([[0.0, 2, 2, 2, 2]]), 0.5, 1, 1, 2, False).item() == 10.5
    assert not tv.roi_align(RAMP, outside, 1.0, 2, 2, 2, True).any()
    values, positions = tv.roi_pool(-RAMP, torch.cat([torch.tensor([[0, 0.5, 0.5, 4.4, 2.5]]), outside]), 1.0, 1, 2)
    assert (values.flatten().tolist(), positions.flatten().tolist()) == ([-7, -9, 0, 0], [7, 9, -1, -1])
    planes = torch.cat([RAMP, RAMP * 10], 1)
    assert tv.ps_roi_align(planes, whole, 1.0, 1, 2, -1)[0].flatten().tolist() == pytest.approx([10, 130])
    assert tv.ps_roi_pool(planes, whole, 1.0, 1, 2)[0].flatten().tolist() == [7, 95]
    with pytest.raises(RuntimeError, match="not in the batch"):
        tv.roi_align(RAMP, whole + 1, 1.0, 2, 2, 2, True)


def test_a_deformable_convolution_with_one_offset_is_a_shifted_convolution():
    x, weight, bias = F.pad(torch.randn(2, 4, 5, 6), (2, 0)), torch.randn(6, 2, 3, 2), torch.randn(6)
    offset = torch.tensor([0, 0.25]).repeat(12)[:, None, None].expand(2, 24, 3, 8)
    got = tv.deform_conv2d(x, weight, offset, torch.full([2, 12, 3, 8], 2.0), bias, 2, 1, 1, 1, 1, 2, 2, 2, True)
    shifted = x.lerp(F.pad(x, (-1, 1)), 0.25)
    torch.testing.assert_close(got, F.conv2d(2 * shifted, weight, bias, (2, 1), 1, (1, 2), 2), atol=1e-4, rtol=1e-4)


def _detections(count):
    return torch.randn(1, 2, 4 + count, 9), torch.rand(count, 4) * 4 + torch.tensor([0, 0, 3, 3])


@pytest.mark.parametrize("runtime", ["onnx", "torch"])
def test_a_detection_head_is_served(service, runtime):
    file = from_source(
        "kept = boxes[torch.ops.torchvision.nms(boxes, boxes[:, 0], 0.4)]\n"
        "rois = torch.cat([torch.zeros_like(kept[:, :1]), kept], 1)\n"
        "return torch.ops.torchvision.roi_align(x, rois, 0.5, 2, 2, 2, False)",
        "x, boxes",
    )
    if runtime == "onnx":
        served(service, file, _detections(6), _detections(20), _detections(0))
        return
    model = succeeded(service.convert(file, npz(_detections(6)), runtime="torch"))
    inputs = _detections(20)
    assert_same(service.outputs(model, [x.numpy() for x in inputs]), [torch.jit.load(io.BytesIO(file))(*inputs)])
