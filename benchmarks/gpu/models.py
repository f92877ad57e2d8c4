"""ResNet-50 and an encoder of BERT-base's size, with random weights and no library but PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

_VOCABULARY, _TOKENS, _WIDTH, _HEADS, _LAYERS = 30522, 128, 768, 12, 12


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _normed(inputs, width, 1), nn.ReLU(), _normed(width, width, 3, stride), nn.ReLU(),
            _normed(width, 4 * width, 1),
        )  # fmt: skip
        self.shortcut = nn.Identity() if inputs == 4 * width else _normed(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def _resnet() -> nn.Module:
    layers, channels = [_normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            layers.append(_Bottleneck(channels, 64 << stage, 2 if stage and not block else 1))
            channels = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(_WIDTH, _WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)
        self.first, self.second = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(2, (_HEADS, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        x = self.first(x + self.mix(scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)))
        result: Tensor = self.second(x + self.down(gelu(self.up(x))))
        return result


class _Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.norm = nn.Embedding(_VOCABULARY, _WIDTH), nn.LayerNorm(_WIDTH)
        self.positions = nn.Parameter(torch.randn(_TOKENS, _WIDTH))
        self.layers = nn.ModuleList(_Layer() for _ in range(_LAYERS))

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        x: Tensor = self.norm(self.words(ids) + self.positions)
        for layer in self.layers:
            x = layer(x, mask[:, None, None] > 0)
        return x[:, 0]


class Model(NamedTuple):
    make: Callable[[], nn.Module]
    draw: Callable[[int], tuple[Tensor, ...]]


MODELS = {
    "ResNet-50": Model(_resnet, lambda rows: (torch.randn(rows, 3, 224, 224),)),
    "BERT-base": Model(
        _Encoder,
        lambda rows: (torch.randint(_VOCABULARY, (rows, _TOKENS)), torch.ones(rows, _TOKENS, dtype=torch.int64)),
    ),
}
