"""A model past 2 GB through the real service, with the peak memory of all its processes together.

    python -m benchmarks.large_model [--gigabytes 2.5] [onnx] [torchscript]

It needs free disk of six times the model's size.
"""

from __future__ import annotations

import argparse
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import psutil
import torch

from engine.tensors.dtypes import Array
from tests.support.service import Service, serving, succeeded

_WIDTH = 4096
_LAYER_BYTES = _WIDTH * _WIDTH * 4


def _network(gigabytes: float) -> torch.nn.Sequential:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(round(gigabytes * 1e9 / _LAYER_BYTES + 0.5))]
    for layer in layers:
        torch.nn.init.kaiming_uniform_(layer.weight)  # so that the result depends on every layer
    return torch.nn.Sequential(*(step for layer in layers for step in (layer, torch.nn.ReLU()))).requires_grad_(False)


def _write_torchscript(network: torch.nn.Sequential, path: Path) -> None:
    torch.jit.trace(network.eval(), torch.ones(1, _WIDTH), check_trace=False).save(path)


def _write_onnx(network: torch.nn.Sequential, path: Path) -> None:
    x = value = ir.val("x", ir.DataType.FLOAT, ir.Shape(["batch", _WIDTH]))
    tape = ir.tape.Tape()
    for number, layer in enumerate(list(network)[::2]):
        weights = [tape.initializer(ir.tensor(p.numpy()), f"{name}{number}") for name, p in layer.named_parameters()]
        value = tape.op("Relu", [tape.op("Gemm", [value, *weights], {"transB": 1})])
    value.type, value.shape = x.type, x.shape
    graph = ir.Graph([x], [value], nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": 21}, name="net")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path, "w") as archive:
        ir.save(ir.Model(graph, ir_version=10), Path(folder, "net.onnx"), external_data="net.data")
        for file in Path(folder).iterdir():
            archive.write(file, file.name)


_WRITERS: dict[str, Callable[[torch.nn.Sequential, Path], None]] = {
    "onnx": _write_onnx,
    "torchscript": _write_torchscript,
}


@contextmanager
def _measured(service: Service, label: str, size: int) -> Iterator[None]:
    """Resident sizes count a shared page once for each process that has it, and proportional sizes once in all."""
    root, done, samples = psutil.Process(service.process.pid), threading.Event(), [(0, 0)]

    def watch() -> None:
        while not done.wait(0.05):
            with suppress(psutil.NoSuchProcess):
                sizes = [process.memory_full_info() for process in (root, *root.children(recursive=True))]
                samples.append((sum(entry.rss for entry in sizes), sum(entry.pss for entry in sizes)))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    peaks = (max(column) for column in zip(*samples, strict=True))
    print(f"| {label} | {' | '.join(f'{peak / 1e9:.2f} GB ({peak / size:.2f}x)' for peak in peaks)} |", flush=True)


def _download(service: Service, model_id: str, folder: Path) -> Path:
    with service.client.stream("GET", f"/models/{model_id}/onnx") as reply, (folder / "download").open("wb") as file:
        file.writelines(reply.raise_for_status().iter_bytes())
    return folder / "download"


def _run_download(download: Path, x: Array) -> Array:
    with zipfile.ZipFile(download) as archive:
        archive.extractall(download.parent)
    session = ort.InferenceSession(download.with_name("model.onnx"), providers=["CPUExecutionProvider"])
    return np.asarray(session.run(None, {session.get_inputs()[0].name: x})[0])


def _measure(kind: str, gigabytes: float, folder: Path) -> None:
    network, x, path = _network(gigabytes), torch.randn(2, _WIDTH), folder / "upload"
    expected = network(x).numpy()
    _WRITERS[kind](network, path)
    del network
    size = path.stat().st_size
    with serving("--device", "cpu") as service:
        with _measured(service, f"{kind}, {size / 1e9:.2f} GB: convert", size), path.open("rb") as file:
            model = succeeded(service.client.post("/convert", files={"model": file}))
        path.unlink()
        with _measured(service, "infer, 4 callers", size), ThreadPoolExecutor(4) as threads:
            results = list(threads.map(lambda _: service.outputs(model, [x.numpy()])[0], range(8)))
        with _measured(service, "download", size):
            download = _download(service, model["id"], folder)
    for result in (*results, _run_download(download, x.numpy())):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4 * np.abs(expected).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(_WRITERS), help=" or ".join(_WRITERS))
    parser.add_argument("--gigabytes", type=float, default=2.5)
    arguments = parser.parse_args()
    print("| step | peak resident | peak proportional |\n|---|---|---|")
    for kind in arguments.kinds:
        with tempfile.TemporaryDirectory() as folder:
            _measure(kind, arguments.gigabytes, Path(folder))


if __name__ == "__main__":
    main()
