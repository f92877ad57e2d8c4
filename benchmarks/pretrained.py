"""Converts pretrained models over HTTP with no field but `model`, and compares them with PyTorch at other sizes.

    python -m benchmarks.pretrained

The models are downloaded from Hugging Face.
"""

from __future__ import annotations

import io
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from tests.support.service import Service, serving, succeeded

TOLERANCE = 1e-4


class Text(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)[0]


class Image(Text):
    def forward(self, pixel_values: Tensor) -> Any:  # type: ignore[override]
        return self.model(pixel_values=pixel_values)[0]


def tokens(batch: int, length: int) -> tuple[Tensor, ...]:
    """Rows after the first are padded at the end."""
    lengths = torch.tensor([length - 2 * row for row in range(batch)])
    return torch.randint(1000, 20000, (batch, length)), (torch.arange(length) < lengths[:, None]).long()


def images(batch: int, _length: int) -> tuple[Tensor, ...]:
    return (torch.randn(batch, 3, 224, 224),)


@dataclass(frozen=True)
class Pretrained:
    name: str
    loader: str
    inputs: Callable[[int, int], tuple[Tensor, ...]]

    def load(self) -> nn.Module:
        model = getattr(transformers, self.loader).from_pretrained(self.name)
        return (Text if self.inputs is tokens else Image)(model).eval()

    def traced(self, model: nn.Module) -> bytes:
        file = io.BytesIO()
        with torch.no_grad():
            torch.jit.save(torch.jit.trace(model, self.inputs(1, 16), check_trace=False), file)
        return file.getvalue()


MINILM = Pretrained("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", tokens)
RESNET50 = Pretrained("microsoft/resnet-50", "AutoModelForImageClassification", images)
MODELS = (
    MINILM,
    RESNET50,
    Pretrained("distilbert/distilgpt2", "AutoModelForCausalLM", tokens),
    Pretrained("google/vit-base-patch16-224", "AutoModelForImageClassification", images),
)


def check(
    service: Service, name: str, file: bytes, original: nn.Module, inputs: tuple[Tensor, ...], *extra: Tensor
) -> bool:
    started = time.perf_counter()
    model = succeeded(service.convert(file))
    seconds = time.perf_counter() - started
    with torch.no_grad():
        expected = original(*inputs).numpy()
    got = service.outputs(model, [tensor.numpy() for tensor in (*inputs, *extra)])[0]
    error = float(np.abs(got - expected).max() / np.abs(expected).max()) if got.shape == expected.shape else np.inf
    notes = [*model["constraints"], *(warning["code"] for warning in model["warnings"])]
    print(
        f"| {name} | {seconds:.1f} | {len(model['graph']['nodes'])} | {model['inputs'][0]['shape']} "
        f"| {model['verification']['status']} | {error:.1e} | {'; '.join(notes)} |",
        flush=True,
    )
    return error <= TOLERANCE


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    passed = []
    with serving() as service:
        print(
            "| model | convert, s | nodes | first input | verification | error / scale | notes |\n" + "|---" * 7 + "|"
        )
        for entry in MODELS:
            original = entry.load()
            passed.append(check(service, entry.name, entry.traced(original), original, entry.inputs(3, 23)))
        name, inputs = "Xenova/all-MiniLM-L6-v2", tokens(3, 23)
        upload = Path(hf_hub_download(name, "onnx/model.onnx")).read_bytes()
        passed.append(check(service, name, upload, MINILM.load(), inputs, torch.zeros_like(inputs[0])))
    sys.exit(0 if all(passed) else f"An error is above {TOLERANCE} of the output's scale.")


if __name__ == "__main__":
    main()
