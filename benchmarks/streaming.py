"""Converts Silero's voice activity detector, a scripted model with state, and streams audio through the service.

    python -m benchmarks.streaming

The model comes from the `silero-vad` package, which pip downloads.
"""

from __future__ import annotations

import io
import json
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engine.tensors.dtypes import Array
from tests.support.service import Service, decode, encode, serving, succeeded

PACKAGE = "silero-vad==6.3"
CHUNKS = 20
TOLERANCE = 1e-4
STREAMS = ((16000, 512, 1), (8000, 256, 3), (48000, 1536, 2))
"""The sample rate, the samples in a chunk, and the batch. The example is like the first."""


def download() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, PACKAGE], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return wheel.read("silero_vad/data/silero_vad.jit")


def audio(rate: int, samples: int, batch: int) -> Iterator[Array]:
    """A gliding tone with overtones that swells and fades, over noise."""
    time = np.arange(CHUNKS * samples) / rate
    phase = 2 * np.pi * (120 * time + 90 * time**2)
    voice = sum(np.sin(k * phase) / k for k in range(1, 20)) * np.sin(np.pi * time / time[-1]) ** 2
    noise = np.random.default_rng(0).normal(0, 0.01, (batch, len(time)))
    yield from np.split((0.2 * voice + noise).astype(np.float32), CHUNKS, axis=1)


def largest_error(service: Service, model: dict[str, Any], file: bytes, rate: int, samples: int, batch: int) -> float:
    original = torch.jit.load(io.BytesIO(file))
    names = [port["name"] for port in model["inputs"] if port.get("role") == "state"]
    state: dict[str, Any] = {}
    error = 0.0
    for chunk in audio(rate, samples, batch):
        request = {"model": model["id"], "inputs": {"x": encode(chunk), "sr": rate, **state}}
        outputs = succeeded(service.client.post("/infer", json=request))["outputs"]
        state = {name: outputs[f"{name}_out"] for name in names}
        expected = original(torch.from_numpy(chunk), rate).detach().numpy()
        error = max(error, float(np.abs(decode(outputs["output"]) - expected).max()))
    return error


def main() -> int:
    warnings.simplefilter("ignore")
    file = download()
    example = json.dumps({"x": next(audio(*STREAMS[0])).tolist(), "sr": STREAMS[0][0]}).encode()
    with serving() as service:
        model = succeeded(service.convert(file, example))
        print(f"runtime {model['runtime']}, verification {model['verification']}, warnings {model['warnings']}")
        errors = [largest_error(service, model, file, *stream) for stream in STREAMS]
    for (rate, _, batch), error in zip(STREAMS, errors, strict=True):
        print(f"{rate} Hz, batch {batch}: largest error over {CHUNKS} chunks {error:.1e}")
    return int(max(errors) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
