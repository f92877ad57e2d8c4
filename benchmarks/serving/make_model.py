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

from benchmarks.photo_crops import calibration_crops, held_out_crops
from benchmarks.pretrained import MINILM, RESNET50, Image, images, tokens
from benchmarks.samples import sentences
from benchmarks.serving.models import Model

_Case = dict[str, Tensor]
_SMALL_CASES, _LARGE_CASES = 128, 4
_TOKENS, _IDS, _VOCABULARY = 32, 8, 10_000


class _Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(_VOCABULARY, 32)
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, ids: Tensor, features: Tensor) -> Tensor:
        scores: Tensor = self.layers(torch.cat([self.table(ids).mean(1), features], 1))
        return scores


def _text(ids: Tensor) -> _Case:
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _module_and_cases(model: Model) -> tuple[nn.Module, list[_Case]]:
    match model.name:
        case "mlp":
            layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
            return layers, [{"input": torch.randn(1, 64)} for _ in range(_SMALL_CASES)]
        case "ranker" | "ranker-mixed":
            mixed = torch.randint(1, 2 * _IDS, (_SMALL_CASES,)).tolist()
            lengths = [_IDS] * _SMALL_CASES if model.name == "ranker" else [_IDS, *mixed[1:]]
            cases = [{"ids": torch.randint(_VOCABULARY, (1, n)), "features": torch.randn(1, 32)} for n in lengths]
            return _Ranker(), cases
        case "minilm":
            return MINILM.load(), [_text(tokens(1, _TOKENS)[0]) for _ in range(_LARGE_CASES)]
        case "sentences" | "short-sentences":
            texts = transformers.AutoTokenizer.from_pretrained(MINILM.name)(sentences(_SMALL_CASES))["input_ids"]
            kept = [ids for ids in texts if model.name == "sentences" or len(ids) <= _TOKENS]
            return MINILM.load(), [_text(torch.tensor([ids])) for ids in kept]
        case "resnet50":
            np.savez(model.example, pixel_values=calibration_crops())
            crops = torch.from_numpy(held_out_crops(_LARGE_CASES))
            return RESNET50.load(), [{"pixel_values": crop[None]} for crop in crops]
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    cases = [{"pixel_values": images(1, 0)[0]} for _ in range(_LARGE_CASES)]
    return Image(transformers.ResNetForImageClassification(config)), cases


def make(model: Model) -> None:
    torch.manual_seed(0)
    module, cases = _module_and_cases(model)
    module, arguments = module.eval(), tuple(torch.cat([tensor, tensor]) for tensor in cases[0].values())
    with torch.no_grad():
        torch.jit.trace(module, arguments, check_trace=False).save(model.traced)
        answered = [case | {"output": module(*case.values())} for case in cases]
    free = [{0: "batch"} if tensor.is_floating_point() else {0: "batch", 1: "sequence"} for tensor in arguments]
    torch.onnx.export(
        module, arguments, model.exported, input_names=list(cases[0]), output_names=["output"],
        dynamic_shapes=free, external_data=False, verbose=False,
    )  # fmt: skip
    arrays = {f"{at}.{name}": tensor.numpy() for at, case in enumerate(answered) for name, tensor in case.items()}
    np.savez(model.cases, allow_pickle=False, **arrays)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    make(Model(sys.argv[1], Path(sys.argv[2])))
