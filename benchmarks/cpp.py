"""Times generated headers against ONNX Runtime's `session.run`, at batch 1 on one thread.

python -m benchmarks.cpp --write docs/cpp.md
"""

from __future__ import annotations

import io
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from torch import nn

from benchmarks.pages import command_line, figure, hardware, publish, table
from tests.support.compiled import Compiled
from tests.support.service import Service, serving, succeeded

FLAGS = ("-O3", "-march=native")
_ROUNDS = 5


def _lenet() -> nn.Module:
    features = [nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU()]
    head = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    return nn.Sequential(*features, nn.MaxPool2d(2), nn.Flatten(), *head)


def _conv_net() -> nn.Module:
    blocks = [
        nn.Sequential(nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU())
        for before, after, stride in ((3, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def _models() -> list[tuple[str, nn.Module, tuple[int, ...], float | None]]:
    """Each with the shape of a row, and the least speed that is wanted of it, relative to ONNX Runtime."""
    encoder = nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True)
    return [
        ("MLP, 64-128-10", nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), (64,), 3),
        ("LeNet-5, 28 x 28", _lenet(), (1, 28, 28), 0.5),
        ("Four 3 x 3 convolutions of 16 to 64 channels, 32 x 32", _conv_net(), (3, 32, 32), None),
        ("Transformer encoder layer, 16 tokens of 64", encoder, (16, 64), None),
    ]


def _seconds_per_run(session: Any, feed: dict[str, Any], calls: int) -> float:
    start = time.thread_time()
    for _ in range(calls):
        session.run(None, feed)
    return (time.thread_time() - start) / calls


def _measure(service: Service, module: nn.Module, shape: tuple[int, ...], seconds: float) -> tuple[float, float]:
    """Seconds for one call of the header, and of ONNX Runtime."""
    x, file = torch.randn(1, *shape), io.BytesIO()
    torch.jit.save(torch.jit.trace(module.eval(), x, check_trace=False), file)
    model = succeeded(service.convert(file.getvalue(), signature=[{"shape": ["batch", *shape]}]))
    header, graph = (service.client.get(f"/models/{model['id']}/{kind}").raise_for_status() for kind in ("cpp", "onnx"))
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(graph.content, options, ["CPUExecutionProvider"])
    feed = {model["inputs"][0]["name"]: x.numpy()}
    expected = session.run(None, feed)
    calls = max(1, int(seconds / _seconds_per_run(session, feed, 50)))
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        program = Compiled(Path(folder), {"graphferry": header.text}, *FLAGS)
        for _ in range(_ROUNDS):
            run = program.run("graphferry", 1, [x.numpy()], expected, calls=calls)
            np.testing.assert_allclose(run.outputs[0], expected[0], rtol=1e-4, atol=1e-5)
            ours.append(run.seconds)
            theirs.append(_seconds_per_run(session, feed, calls))
    return median(ours), median(theirs)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="of ONNX Runtime's calls in each round")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    rows = []
    with serving("--device", "cpu", "--workers", "1") as service:
        for title, module, shape, target in _models():
            ours, theirs = _measure(service, module, shape, arguments.seconds)
            verdict = "" if target is None else f"≥ {target:g}: {'met' if theirs / ours >= target else 'missed'}"
            rows.append([title, figure(ours * 1e6), figure(theirs * 1e6), figure(theirs / ours), verdict])
    compiler = subprocess.check_output(["g++", "-dumpfullversion"], text=True).strip()
    setting = (
        f"Medians of {_ROUNDS} rounds, in CPU time on one thread, on {hardware()}.\n"
        f"g++ {compiler} with `{' '.join(FLAGS)}`, and ONNX Runtime {ort.__version__} called from Python."
    )
    head = ["model, at batch 1", "header, µs", "`session.run`, µs", "times as fast", "target"]
    publish(f"{table(head, rows)}\n\n{setting}", arguments.write)


if __name__ == "__main__":
    main()
