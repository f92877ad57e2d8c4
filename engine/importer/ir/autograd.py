"""How to call a model that uses autograd itself, as a force field does to get its forces from its energy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.torch_private import tree_leaves


@dataclass(frozen=True)
class AutogradUse:
    arguments: frozenset[int]
    """The positions of the arguments that it differentiates by, and expects its caller to set `requires_grad` on."""
    parameters: frozenset[str]
    """The paths of the attributes that it differentiates by."""
    accumulating: frozenset[str]
    """The paths of the attributes whose `.grad` it reads. In PyTorch, that is a sum over all calls so far."""

    def requiring_grad(self, arguments: Sequence[Any]) -> list[Tensor]:
        leaves = tree_leaves([arguments[position] for position in sorted(self.arguments)])
        return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]

    @contextmanager
    def enabled(self, arguments: Sequence[Any], weights: Sequence[Tensor]) -> Iterator[None]:
        """Turns grad mode on for one call, and afterwards undoes what autograd did to the model's `weights`."""
        flags = [weight.requires_grad for weight in weights]
        for tensor in self.requiring_grad(arguments):
            tensor.requires_grad_()
        try:
            with torch.enable_grad():
                yield
        finally:
            for weight, flag in zip(weights, flags, strict=True):
                if weight.is_leaf:
                    weight.requires_grad_(flag).grad = None


def _grad(
    outputs: list[Tensor], inputs: list[Tensor], upstream: Any, retain: bool | None, create: bool, allow_unused: bool
) -> list[Tensor | None]:
    return list(torch.autograd.grad(outputs, inputs, upstream, retain, create, allow_unused=allow_unused))


AUTOGRAD_CALLS: dict[str, Any] = {
    "aten::grad": _grad,
    "aten::backward": torch.autograd.backward,
    "prim::grad": lambda tensor: tensor.grad,
}
"""TorchScript's operators that compute or read gradients, on real tensors."""
