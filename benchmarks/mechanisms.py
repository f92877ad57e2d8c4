"""What Winograd convolution and a second frontend gain, between two servers that differ only in that. It needs wrk.

    python -m benchmarks.mechanisms --write docs/performance.md

The networks' weights are downloaded from Hugging Face.
"""

from __future__ import annotations

import io
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks.pages import command_line, figure, hardware, publish, spread, table
from benchmarks.pretrained import Pretrained, images
from benchmarks.serving.load import CONNECTIONS, rate, reply_times
from engine.backends.onnxruntime.optimised_cache import WINOGRAD_GRAPH, WINOGRAD_WEIGHTS
from engine.store.checksums import write_checksums
from tests.support.protocols import NATIVE, V2_BINARY, request
from tests.support.service import Service, serving, succeeded

_ROUNDS, _SECONDS = 6, 2
_VGG_CHANNELS = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        projection = nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*(projection if stride == 2 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x))


def _weights(repository: str) -> dict[str, Tensor]:
    return dict(load_file(hf_hub_download(repository, "model.safetensors")))


def _resnet18() -> nn.Module:
    layers: dict[str, nn.Module] = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    layers |= {"relu": nn.ReLU(), "pool": nn.MaxPool2d(3, 2, 1)}
    for number, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{number}"] = nn.Sequential(_Block(inputs, outputs), _Block(outputs, outputs))
    layers |= {"mean": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    model.load_state_dict(_weights("timm/resnet18.a1_in1k"))
    return model


def _vgg16() -> nn.Module:
    """Without its classifier."""
    model, inputs = nn.Sequential(), 3
    for stage in _VGG_CHANNELS:
        for outputs in stage:
            model += nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU())
            inputs = outputs
        model.append(nn.MaxPool2d(2))
    weights = _weights("timm/vgg16.tv_in1k")
    model.load_state_dict({name: weights[f"features.{name}"] for name in model.state_dict()})
    return model


def _traced(model: nn.Module, x: Tensor) -> bytes:
    file = io.BytesIO()
    with torch.no_grad():
        torch.jit.save(torch.jit.trace(model.eval(), x, check_trace=False), file)
    return file.getvalue()


def _store(service: Service, file: bytes) -> str:
    return str(succeeded(service.convert(file, signature=[{"name": "x"}]))["id"])


def _compare(services: Sequence[Service], model_id: str, x: Tensor, form: str) -> list[str]:
    """The two servers' requests a second, their median ratio, and its range."""
    requests = [request(form, service.url, model_id, {"x": x.numpy()}) for service in services]
    for each in requests:
        reply_times(each, CONNECTIONS, 1)  # loads the model
    rates: list[list[float]] = [[], []]
    for turn in range(_ROUNDS):
        for side in (1, 0) if turn % 2 else (0, 1):
            rates[side].append(rate(reply_times(requests[side], CONNECTIONS, _SECONDS)))
    ratios = [on / off for on, off in zip(*rates, strict=True)]
    return [*(figure(median(each)) for each in rates), f"{median(ratios):.2f}", spread(ratios)]


def _winograd(scratch: Path) -> Iterator[list[str]]:
    resnet50 = Pretrained("microsoft/resnet-50", "AutoModelForImageClassification", images)
    networks = {"ResNet-18": _resnet18(), "ResNet-50": resnet50.load(), "VGG-16": _vgg16()}
    (x,), on, off = images(1, 0), scratch / "on", scratch / "off"
    with serving(data_dir=on) as service:
        ids = {title: _store(service, _traced(network, x)) for title, network in networks.items()}
    shutil.copytree(on, off)
    for graph in list(off.rglob(WINOGRAD_GRAPH)):
        graph.unlink()
        graph.with_name(WINOGRAD_WEIGHTS).unlink()
        write_checksums(graph.parents[1])
    with serving(data_dir=on) as first, serving(data_dir=off) as second:
        for title, model_id in ids.items():
            yield ["Winograd", f"{title}, binary", *_compare((first, second), model_id, x, V2_BINARY)]


def _frontends() -> Iterator[list[str]]:
    file = _traced(nn.Linear(768, 10), torch.zeros(2, 768))
    with serving("--fronts", "2") as first, serving("--fronts", "1") as second:
        (model_id,) = {_store(service, file) for service in (first, second)}
        for rows in (1, 32):
            figures = _compare((first, second), model_id, torch.randn(rows, 768), NATIVE)
            yield ["a second frontend", f"a linear layer, {rows} x 768 numbers in JSON", *figures]


def main() -> None:
    page = command_line(__doc__).parse_args().write
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [*_winograd(Path(scratch)), *_frontends()]
    head = ["mechanism", "workload", "requests/s with", "without", "ratio", "range of the rounds"]
    publish(f"Medians of {_ROUNDS} rounds of {_SECONDS} s, on {hardware()}.\n\n{table(head, rows)}", page, "mechanisms")


if __name__ == "__main__":
    main()
