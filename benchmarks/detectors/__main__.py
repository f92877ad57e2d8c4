"""Converts scripted torchvision detectors over HTTP, and compares them with torchvision on other images and sizes.

    python -m benchmarks.detectors [NAME...] [--python PATH]

Each is checked from /infer, from the download in plain ONNX Runtime, and under runtime=torch. The names are in
make_models.py. torchvision is installed in an environment of its own, unless --python names one that has it.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from benchmarks.serving.environments import torchvision_python
from engine.tensors.dtypes import Array
from tests.support.service import Service, decode, encode, npz, serving, succeeded

TOLERANCE = 1e-3
"""Of an output's largest value."""
Outputs = dict[str, list[Array]]
Calls = list[tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]]


def largest_error(run: Callable[[list[Array]], Outputs], calls: Calls) -> float:
    errors = [0.0]
    for images, detections in calls:
        outputs = run([image.numpy() for image in images])
        for name in detections[0]:
            for got, expected in zip(outputs[name], (each[name].numpy() for each in detections), strict=True):
                if got.shape != expected.shape:
                    return np.inf
                errors += [np.abs(got - expected).max() / np.abs(expected).max(initial=1)] if got.size else []
    return float(np.max(errors))


def from_service(service: Service, model: dict[str, Any], images: list[Array]) -> Outputs:
    reply = service.client.post("/infer", json={"model": model["id"], "inputs": {"images": list(map(encode, images))}})
    outputs = succeeded(reply)["outputs"]
    return {port["name"]: list(map(decode, outputs[port["name"]])) for port in model["outputs"] if "role" not in port}


def from_download(session: onnxruntime.InferenceSession, images: list[Array]) -> Outputs:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"images": images}), strict=True))


def check(service: Service, folder: Path, name: str) -> bool:
    file, calls = (folder / f"{name}.pt").read_bytes(), torch.load(folder / f"{name}.calls")
    example, started = npz([image.numpy() for image in calls[0][0]]), time.perf_counter()
    model = succeeded(service.convert(file, example))
    seconds = time.perf_counter() - started
    download = onnxruntime.InferenceSession(service.client.get(f"/models/{model['id']}/onnx").content)
    unconverted = succeeded(service.convert(file, example, runtime="torch"))
    runs = (
        partial(from_service, service, model),
        partial(from_download, download),
        partial(from_service, service, unconverted),
    )
    errors = [largest_error(run, calls) for run in runs]
    counts = [len(each["boxes"]) for _, detections in calls for each in detections]
    state = [port["name"] for each in (model, unconverted) for port in each["inputs"] if "role" in port]
    columns = [name, f"{seconds:.0f}", model["verification"]["status"], counts, *(f"{e:.1e}" for e in errors), state]
    print("|", " | ".join(map(str, columns)), "|", flush=True)
    return all(error <= TOLERANCE for error in errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["ssdlite", "faster_rcnn_mobilenet", "faster_rcnn", "mask_rcnn"])
    parser.add_argument("--python", type=Path, help="an interpreter that has torchvision")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, serving() as service:
        maker = Path(__file__).with_name("make_models.py")
        subprocess.run([options.python or torchvision_python(), maker, folder, *options.names], check=True)
        print("| model | convert, s | verification | detections | /infer | download | torch | state |")
        print("|---" * 8 + "|")
        passed = [check(service, Path(folder), name) for name in options.names]
    sys.exit(0 if all(passed) else f"An error is above {TOLERANCE} of an output's largest value.")


if __name__ == "__main__":
    main()
