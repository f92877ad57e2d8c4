"""Generates text with distilgpt2, whose key-value cache the server keeps, and compares with a local loop.

    python -m benchmarks.kv_cache [--rounds 5] [--write docs/sequences.md]

The model is downloaded from Hugging Face, and traced with its whole cache as one rank-6 input. The conversion's peak
memory is checked too: every axis of the cache may be free, and probes that grew them all would take too much.
"""

from __future__ import annotations

import io
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
import psutil
import torch
import transformers
import tritonclient.http as triton
from torch import Tensor, nn

import graphferry
from benchmarks.pages import command_line, figure, hardware, publish, spread, table
from benchmarks.pretrained import TOLERANCE
from engine.resources import usable_cores
from engine.tensors.dtypes import Array
from tests.support.service import Service, serving, succeeded

NAME = "distilbert/distilgpt2"
MAX_BYTES = 3e9
PROMPT, TOKENS = "The ferry left the harbour at dawn, and", 100
EMPTY_CACHE = np.zeros((6, 2, 1, 12, 0, 64), np.float32)


class Cached(nn.Module):
    """`past` is [layers, keys and values, batch, heads, length, width]."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        cache: Any = transformers.DynamicCache()
        for layer in range(len(past)):
            cache.update(past[layer, 0], past[layer, 1], layer)
        logits = self.model(input_ids=input_ids, past_key_values=cache, use_cache=True).logits
        return logits, torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])


def inputs(batch: int, length: int, past: int) -> tuple[Tensor, Tensor]:
    return torch.randint(1000, 20000, (batch, length)), torch.randn(6, 2, batch, 12, past, 64)


def traced() -> tuple[nn.Module, bytes]:
    model, file = Cached(transformers.AutoModelForCausalLM.from_pretrained(NAME)).eval(), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, inputs(1, 4, 16), check_trace=False), file)
    return model, file.getvalue()


def largest_process(service: Service) -> int:
    """Resident bytes."""
    sizes = [0]
    for child in psutil.Process(service.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            sizes.append(child.memory_info().rss)
    return max(sizes)


def converted(service: Service, original: nn.Module, file: bytes) -> tuple[dict[str, Any], int]:
    """The model, and the peak memory of any process while it converted."""
    with ThreadPoolExecutor(1) as thread:
        reply, peak = thread.submit(service.convert, file, state={"past": "output_1"}, name="gpt"), 0
        while not reply.done():
            peak = max(peak, largest_process(service))
            time.sleep(0.01)
    model, other = succeeded(reply.result()), inputs(2, 3, 9)
    got, expected = service.outputs(model, [tensor.numpy() for tensor in other])[0], original(*other)[0].numpy()
    if peak > MAX_BYTES or not np.abs(got - expected).max() <= TOLERANCE * np.abs(expected).max():
        sys.exit("The peak memory or the error is above its limit.")
    return model, peak


def generate(logits_of: Callable[[Array], Array], prompt: list[int]) -> list[int]:
    tokens: list[int] = []
    for _ in range(TOKENS):
        tokens.append(int(logits_of(np.array([tokens[-1:] or prompt]))[0, -1].argmax()))
    return tokens


def passing_the_cache(run: Callable[[Array, Array], Any], prompt: list[int]) -> list[int]:
    cache = EMPTY_CACHE

    def logits_of(ids: Array) -> Array:
        nonlocal cache
        logits, cache = run(ids, cache)
        return np.asarray(logits)

    return generate(logits_of, prompt)


def in_a_sequence(client: graphferry.Client, prompt: list[int]) -> list[int]:
    def logits_of(ids: Array) -> Array:
        (logits,) = stream.infer(ids).values()  # the only output, so there is no state on the wire
        return np.asarray(logits)

    with client.sequence("gpt") as stream:
        return generate(logits_of, prompt)


def with_tritonclient(url: str, prompt: list[int]) -> list[int]:
    def logits_of(ids: Array) -> Array:
        tensor, step = triton.InferInput("input_ids", ids.shape, "INT64").set_data_from_numpy(ids), next(steps)
        result = client.infer("gpt", [tensor], sequence_id=1, sequence_start=step == 1, sequence_end=step == TOKENS)
        return np.asarray(result.as_numpy("output_0"))

    steps = count(1)
    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        return generate(logits_of, prompt)


def local_session(client: graphferry.Client) -> Any:
    """The download without its checks, on every core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    with tempfile.TemporaryDirectory() as folder:
        return onnxruntime.InferenceSession(client.save("gpt", Path(folder, "gpt.onnx"), checks=False), options)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data-dir", type=Path, help="a store that keeps the converted model for the next run")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    original, file = traced()
    prompt = transformers.AutoTokenizer.from_pretrained(NAME).encode(PROMPT)
    expected = passing_the_cache(lambda ids, cache: original(torch.as_tensor(ids), torch.as_tensor(cache)), prompt)
    with (
        serving("--log-requests", "0", data_dir=arguments.data_dir) as service,
        graphferry.Client(service.url) as client,
    ):
        model, peak = converted(service, original, file)
        print(f"{len(file) / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB, {model['inputs']}, {model['batching']}")
        session = local_session(client)
        ways: dict[str, Callable[[], list[int]]] = {
            "a local ONNX Runtime loop": lambda: passing_the_cache(
                lambda ids, cache: session.run(None, {"input_ids": ids, "past": cache}), prompt
            ),
            "a sequence, with our client": lambda: in_a_sequence(client, prompt),
            "a sequence, with tritonclient": lambda: with_tritonclient(service.url, prompt),
            "explicit state, with our client": lambda: passing_the_cache(
                lambda *both: client.infer("gpt", *both).values(), prompt
            ),
        }
        rates: dict[str, list[float]] = {name: [] for name in ways}
        for number in range(arguments.rounds + 1):  # the first warms up
            for name in list(ways)[:: (-1) ** number]:
                time.sleep(0.5)  # until the threads of the one before have stopped spinning
                began = time.perf_counter()
                if ways[name]() != expected:
                    sys.exit(f"With {name}, the tokens differ from PyTorch's.")
                rates[name] += [TOKENS / (time.perf_counter() - began)] if number else []
    ratios = {name: np.divide(each, next(iter(rates.values()))) for name, each in rates.items()}
    rows = [
        (name, figure(median(rates[name])), f"{median(each):.2f} ({spread(each)})") for name, each in ratios.items()
    ]
    note = f"Medians of {arguments.rounds} rounds on {hardware()}. Each gave the same {TOKENS} tokens as PyTorch."
    publish(f"{table(['distilgpt2, by', 'tokens a second', 'ratio'], rows)}\n\n{note}", arguments.write, "kv cache")


if __name__ == "__main__":
    main()
