"""Serves pretrained MiniLM at each precision on the CPU, and compares its speed and its answers with float32's.

    python -m benchmarks.precision [--write docs/precision.md]

The model is downloaded from Hugging Face, and converted with no field but `precision`. The load comes from wrk.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from statistics import median

import httpx
import numpy as np
import torch
import transformers

from benchmarks.pages import command_line, figure, hardware, publish, spread, table
from benchmarks.pretrained import MINILM
from benchmarks.serving.load import CONNECTIONS, median_milliseconds, rate, reply_times
from tests.support.protocols import V2_BINARY, Request, request
from tests.support.service import serving, succeeded

_PRECISIONS = ("float32", "float16", "int8")
_SHAPES = ((1, 32), (1, 128), (8, 32))
_TEXT = "A ferry leaves the harbour at dawn, and carries cars, bicycles and sleepy commuters across the narrow sound. "


def _speeds(
    client: httpx.Client, requests: Mapping[str, Request], connections: int, rounds: int
) -> dict[str, list[float]]:
    """Requests a second. The precisions take turns, so that a busy moment slows them all."""
    speeds: dict[str, list[float]] = {precision: [] for precision in requests}
    for number in range(rounds):
        for precision, each in list(requests.items())[:: -1 if number % 2 else 1]:
            times = reply_times(each, connections, 1 if connections == 1 else 2)
            each.send(client)  # it queues behind the requests that wrk left
            speeds[precision].append(1000 / median_milliseconds(times) if connections == 1 else rate(times))
    return speeds


def _row(speeds: Mapping[str, list[float]]) -> list[str]:
    ratios = np.divide(speeds["int8"], speeds["float32"])
    ratio = median(speeds["int8"]) / median(speeds["float32"])
    medians = (figure(median(each)) for each in speeds.values())
    return [*medians, f"{ratio:.2f}", spread(ratios)]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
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
            for connections in (1, CONNECTIONS):
                measured = _speeds(service.client, requests, connections, arguments.rounds)
                speeds.append([f"{rows} x {length}", str(connections), *_row(measured)])
    reported = {each: models[each].get("precision_error", {}).get("relative_error") for each in models}
    accuracy = (
        [each, figure(sizes[each] / 1e6), f"{reported[each]:.2%}" if reported[each] else "", f"{errors[each]:.2%}"]
        for each in models
    )
    parts = [
        f"Requests a second to `/v2` with binary tensors: medians of {arguments.rounds} rounds, on {hardware()}.",
        table(["rows x tokens", "connections", *_PRECISIONS, "int8 / float32", "range of the rounds"], speeds),
        table(["precision", "download, MB", "error in the reply", "error on English text, against PyTorch"], accuracy),
    ]
    publish("\n\n".join(parts), arguments.write)


if __name__ == "__main__":
    main()
