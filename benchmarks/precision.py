"""Serves pretrained MiniLM at each precision on the CPU, and compares its speed and its answers with float32's.

    python -m benchmarks.precision [--write docs/precision.md]

The model is downloaded from Hugging Face, and converted with no field but `precision`.
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import torch
import transformers

from benchmarks.pages import figure, hardware, publish, table
from benchmarks.pretrained import MINILM
from benchmarks.service import serving, succeeded
from benchmarks.serving.protocols import V2_BINARY, Request, request

_PRECISIONS = ("float32", "float16", "int8")
_SHAPES = ((1, 32), (1, 128), (8, 32))
_TEXT = "A ferry leaves the harbour at dawn, and carries cars, bicycles and sleepy commuters across the narrow sound. "


def _milliseconds(client: httpx.Client, requests: Mapping[str, Request], rounds: int) -> dict[str, float]:
    """The precisions take turns, so that a busy moment slows them all."""
    times: dict[str, list[float]] = {precision: [] for precision in requests}
    for _ in range(rounds):
        for precision, each in requests.items():
            each.post(client)  # brings its weights back into the cache
            started = time.perf_counter()
            each.post(client)
            times[precision].append(1000 * (time.perf_counter() - started))
    return {precision: median(each) for precision, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--write", type=Path, help="a page with a marked table to fill")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    module = MINILM.load()
    file, words = MINILM.traced(module), transformers.AutoTokenizer.from_pretrained(MINILM.name)
    speeds, errors = [], dict.fromkeys(_PRECISIONS, 0.0)
    with serving("--device", "cpu") as service:
        models = {each: succeeded(service.convert(file, precision=each)) for each in _PRECISIONS}
        sizes = {each: len(service.client.get(f"/models/{models[each]['id']}/onnx").content) for each in models}
        for rows, length in _SHAPES:
            ids = words([_TEXT * 9] * rows, truncation=True, max_length=length, return_tensors="pt")["input_ids"]
            inputs = {"input_ids": ids.numpy(), "attention_mask": np.ones(ids.shape, np.int64)}
            requests = {each: request(V2_BINARY, service.url, models[each]["id"], inputs) for each in models}
            with torch.no_grad():
                expected = module(ids, torch.ones_like(ids)).numpy()
            for precision, each in requests.items():
                error = np.linalg.norm(each.send(service.client) - expected) / np.linalg.norm(expected)
                errors[precision] = max(errors[precision], float(error))
            times = _milliseconds(service.client, requests, arguments.rounds)
            ratio = f"{times['float32'] / times['int8']:.2f}"
            speeds.append([f"{rows} x {length}", *map(figure, times.values()), ratio])
    reported = {each: models[each].get("precision_error", {}).get("relative_error") for each in models}
    accuracy = (
        [each, figure(sizes[each] / 1e6), f"{reported[each]:.2%}" if reported[each] else "", f"{errors[each]:.2%}"]
        for each in models
    )
    parts = [
        f"Medians of {arguments.rounds} requests from one connection to `/v2`, with binary tensors, on {hardware()}.",
        table(["rows x tokens", *(f"{each}, ms" for each in _PRECISIONS), "int8's speed over float32's"], speeds),
        table(["precision", "download, MB", "error in the reply", "error on English text, against PyTorch"], accuracy),
    ]
    publish("\n\n".join(parts), arguments.write)


if __name__ == "__main__":
    main()
