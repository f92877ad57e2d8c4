"""Writes one model's files. It is a process of its own, so that PyTorch is gone when the measuring starts."""

from __future__ import annotations

import logging
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from benchmarks.pretrained import MINILM, Image, images, tokens
from benchmarks.serving.models import CASES, Model

_TOKENS = 32


def _module_and_inputs(name: str) -> tuple[nn.Module, dict[str, Tensor]]:
    if name == "mlp":
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), {"input": torch.randn(CASES, 64)}
    if name == "minilm":
        return MINILM.load(), dict(zip(("input_ids", "attention_mask"), tokens(CASES, _TOKENS), strict=True))
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    return Image(transformers.ResNetForImageClassification(config)), {"pixel_values": images(CASES, 0)[0]}


def make(model: Model) -> None:
    torch.manual_seed(0)
    module, inputs = _module_and_inputs(model.name)
    module, arguments = module.eval(), tuple(inputs.values())
    with torch.no_grad():
        torch.jit.trace(module, arguments, check_trace=False).save(model.traced)
        output = module(*arguments)
    free = {0: "batch", 1: "sequence"} if model.name == "minilm" else {0: "batch"}
    torch.onnx.export(
        module, arguments, model.exported, input_names=list(inputs), output_names=["output"],
        dynamic_shapes=[free] * len(arguments), external_data=False, verbose=False,
    )  # fmt: skip
    np.savez(
        model.cases, allow_pickle=False, **{k: tensor.numpy() for k, tensor in (inputs | {"output": output}).items()}
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    make(Model(sys.argv[1], Path(sys.argv[2])))
