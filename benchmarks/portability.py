"""Runs the downloads of pretrained models in OpenVINO, and compares their size and node count with PyTorch's export.

    python -m benchmarks.portability [--python PATH] [WORD ...]

The models are downloaded from Hugging Face. OpenVINO gets an environment of its own, and runs under `unshare`, with no
network. Each download is compiled once, with its axes free, and run at two sizes that the conversion did not see.
"""

from __future__ import annotations

import argparse
import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from torch import Tensor, nn

from benchmarks.pretrained import MODELS, TOLERANCE, Pretrained
from benchmarks.serving.environments import openvino_python
from tests.support.service import Service, serving, succeeded

MAX_GROWTH = 1.05
_RUN_IN_OPENVINO = """
import sys, numpy, openvino
model = openvino.Core().compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
for path in sys.argv[2:]:
    numpy.save(path + ".npy", model(list(numpy.load(path).values()))[0])
"""

Inputs = Sequence[Tensor]


def openvino_error(python: Path, download: bytes, calls: Sequence[tuple[Inputs, Tensor]]) -> float:
    """The largest error, relative to the output's scale. Infinity if OpenVINO fails."""
    with tempfile.TemporaryDirectory() as scratch:
        model, feeds = Path(scratch, "model.onnx"), [f"{scratch}/{number}.npz" for number in range(len(calls))]
        model.write_bytes(download)
        for feed, (inputs, _) in zip(feeds, calls, strict=True):
            np.savez(feed, *(tensor.numpy() for tensor in inputs))
        command = ["unshare", "--map-root-user", "--net", str(python), "-c", _RUN_IN_OPENVINO, str(model), *feeds]
        if subprocess.run(command, check=False).returncode:
            return np.inf
        pairs = [(np.load(f"{feed}.npy"), y.numpy()) for feed, (_, y) in zip(feeds, calls, strict=True)]
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() if a.shape == b.shape else np.inf for a, b in pairs]))


def other_inputs(entry: Pretrained, shapes: Sequence[Sequence[Any]]) -> list[Inputs]:
    if len(shapes[0]) == 4 and isinstance(shapes[0][2], str):
        return [[torch.randn(3, 3, 160, 200)], [torch.randn(1, 3, 321, 257)]]
    return [entry.inputs(3, 23), entry.inputs(2, 41)]


def exported_nodes(original: nn.Module, example: Inputs, shapes: Sequence[Sequence[Any]]) -> int:
    """The node count of `torch.onnx.export`, with the same dynamic axes."""
    axes = [{at: torch.export.Dim.DYNAMIC for at, size in enumerate(each) if isinstance(size, str)} for each in shapes]
    program = torch.onnx.export(original, tuple(example), dynamic_shapes=axes, verbose=False)
    assert program is not None
    return len(program.model.graph)


def check(service: Service, python: Path, entry: Pretrained) -> bool:
    original = entry.load()
    source = entry.traced(original)
    model = succeeded(service.convert(source))
    shapes = [port["shape"] for port in model["inputs"]]
    with torch.no_grad():
        calls = [(inputs, original(*inputs)) for inputs in other_inputs(entry, shapes)]
        theirs = exported_nodes(original, entry.inputs(2, 16), shapes)
    sizes, nodes, errors = [], [], []
    for checks in (True, False):
        reply = service.client.get(f"/models/{model['id']}/onnx", params={"checks": checks}).raise_for_status()
        sizes.append(len(reply.content))
        nodes.append(len(onnx.load_from_string(reply.content).graph.node))
        errors.append(openvino_error(python, reply.content, calls))
    axes = ", ".join(dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, str)))
    print(
        f"| {entry.name} | {axes} | {len(source) / 1e6:.1f} | {max(sizes) / 1e6:.1f} | {nodes[0]} | {nodes[1]} "
        f"| {theirs} | {errors[0]:.1e} | {errors[1]:.1e} |",
        flush=True,
    )
    is_right = all(error <= TOLERANCE for error in errors)
    return is_right and max(sizes) <= MAX_GROWTH * len(source) and nodes[1] <= theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the models whose name has one of these")
    parser.add_argument("--python", type=Path, help="an interpreter that has OpenVINO (default: install one)")
    arguments = parser.parse_args()
    entries = [entry for entry in MODELS if any(word in entry.name for word in arguments.words or [""])]
    if not entries:
        parser.error(f"the models are {', '.join(entry.name for entry in MODELS)}")
    python = arguments.python or openvino_python()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with serving() as service:
        print(
            "| model | free axes | source, MB | download, MB | nodes | without checks | PyTorch's export "
            "| OpenVINO's error | without checks |\n" + "|---" * 9 + "|"
        )
        passed = [check(service, python, entry) for entry in entries]
    sys.exit(0 if all(passed) else "A download is wrong in OpenVINO, is too large, or has too many nodes.")


if __name__ == "__main__":
    main()
