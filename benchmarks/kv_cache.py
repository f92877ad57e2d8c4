"""Converts distilgpt2, traced with its whole key-value cache as one rank-6 input, and measures the peak memory.

    python -m benchmarks.kv_cache

The model is downloaded from Hugging Face. Every axis of the cache is a candidate for a free one, so probes that grew
them all at once would take many times the model's size.
"""

from __future__ import annotations

import io
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import psutil
import torch
import transformers
from torch import Tensor, nn

from benchmarks.pretrained import TOLERANCE
from tests.support.service import Service, serving, succeeded

NAME = "distilbert/distilgpt2"
MAX_BYTES = 3e9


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


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    original, file = traced()
    with serving() as service, ThreadPoolExecutor(1) as thread:
        reply, peak = thread.submit(service.convert, file), 0
        while not reply.done():
            peak = max(peak, largest_process(service))
            time.sleep(0.01)
        model, other = succeeded(reply.result()), inputs(2, 3, 9)
        got, expected = service.outputs(model, [tensor.numpy() for tensor in other])[0], original(*other)[0].numpy()
    error = float(np.abs(got - expected).max() / np.abs(expected).max())
    print("| model | file, MB | peak, MB | cache | verification | error / scale |\n" + "|---" * 6 + "|")
    print(
        f"| {NAME} | {len(file) / 1e6:.0f} | {peak / 1e6:.0f} | {model['inputs'][1]['shape']} "
        f"| {model['verification']['status']} | {error:.1e} |"
    )
    sys.exit(0 if peak < MAX_BYTES and error <= TOLERANCE else "The peak or the error is above its limit.")


if __name__ == "__main__":
    main()
