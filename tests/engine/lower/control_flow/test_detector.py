"""A program shaped like a two-stage detector: any number of images, of any sizes, and perhaps nothing found."""

import pytest
import torch
from torch import Tensor, nn

from tests.support.models import scripted
from tests.support.parity import as_json, assert_same
from tests.support.service import decode, succeeded


class Detector(nn.Module):
    stride: list[float] | None

    def __init__(self):
        super().__init__()
        self.score = nn.Conv2d(1, 1, 2, 2, bias=False)
        nn.init.constant_(self.score.weight, 0.25)
        self.stride, self.corners = None, [torch.tensor([0.0, 1.0])]

    def batched(self, images: list[Tensor]) -> Tensor:
        sizes = [list(image.shape) for image in images]
        largest = sizes[0]
        for size in sizes[1:]:
            for axis, length in enumerate(size):
                largest[axis] = max(largest[axis], length)
        batch = torch.zeros(len(images), 1, largest[0], largest[1])
        for i, image in enumerate(images):
            batch[i, 0, : image.size(0), : image.size(1)] = image
        return batch

    def forward(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        self.corners = [corner.to(images[0].device) for corner in self.corners]
        if self.stride is None:
            self.stride = [2.0]
        stride = self.stride
        assert stride is not None
        results: list[dict[str, Tensor]] = []
        for scores in self.score(self.batched(images)).flatten(1):
            best, places = scores.topk(min(3, len(scores)))
            results.append({"spans": places[best > 0.1][:, None] + self.corners[0], "scores": best[best > 0.1]})
        for i, found in enumerate(results):
            results[i]["spans"] = found["spans"] * stride[0]
            found["ends"] = found["spans"][:, 1]
        return results


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_a_detector_takes_any_images_and_has_no_state(service, runtime):
    torch.manual_seed(0)
    model = succeeded(service.convert(scripted(Detector()), as_json({"images": [torch.rand(4, 6)]}), runtime=runtime))
    assert [port["name"] for port in (*model["inputs"], *model["outputs"])] == ["images", "spans", "scores", "ends"]
    for images in ([torch.rand(8, 2), torch.rand(2, 4), torch.rand(5, 7)], [torch.zeros(4, 4)]):
        request = as_json({"model": model["id"], "inputs": {"images": images}})
        outputs = succeeded(service.client.post("/infer", content=request))["outputs"]
        with torch.no_grad():
            expected = Detector()(images)
        for name, items in outputs.items():
            assert_same(list(map(decode, items)), [found[name] for found in expected])
    assert outputs["spans"][0]["shape"] == [0, 2]
