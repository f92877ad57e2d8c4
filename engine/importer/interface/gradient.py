"""Specifies what a gradient model differentiates, and computes the reference gradients with PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from engine.errors import Code, GraphferryError, excerpt
from engine.importer.interface.interface import InputValues, Interface
from engine.importer.interface.outputs import Output
from engine.torch_private import tree_leaves, tree_map


@dataclass(frozen=True)
class GradientSpec:
    """The names of the outputs to differentiate, and of the inputs to differentiate by. None means all eligible."""

    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None


@dataclass(frozen=True)
class GradientSignature:
    """How a gradient model's inputs and outputs relate to those of the original model."""

    inputs: list[str]
    """The original's inputs whose gradients it returns."""
    upstream: list[Output]
    """For each upstream gradient: the name of its extra input, and the path of the result that it belongs to."""


def gradient_name(name: str) -> str:
    return f"grad_{name}"


def chosen(field: str, names: Sequence[str] | None, possible: Collection[str]) -> list[str]:
    """The requested `names` among the `possible` inputs or outputs, in the model's order."""
    if not possible:
        raise GraphferryError(Code.INVALID_MODEL, f"The model has no floating-point tensor among its {field}.")
    if others := [name for name in names or () if name not in possible]:
        raise GraphferryError(
            Code.BAD_REQUEST,
            f"'{field}' has {excerpt(others[0])}, which autograd cannot follow: it is not a floating-point tensor in "
            f"the example. Choose among {', '.join(map(repr, possible))}.",
        )
    return [name for name in possible if names is None or name in names]


def differentiate(
    call: Callable[[list[Any]], Any], interface: Interface, given: InputValues, signature: GradientSignature
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Runs `call` under autograd. Returns the gradients, and the random upstream gradients that were used."""
    with torch.enable_grad():
        sources = {name: tree_map(_leaf, interface.by_name(given)[name]) for name in signature.inputs}
        data = [sources.get(entry.name, datum) for entry, datum in zip(interface.inputs, given, strict=True)]
        # Copies, since the model may write to its inputs.
        result = call(interface.arguments(tree_map(lambda t: t.clone() if isinstance(t, Tensor) else t, data)))
    outputs = {output.name: reduce(operator.getitem, output.path, result) for output in signature.upstream}
    generator = torch.Generator().manual_seed(0)
    upstream = {name: torch.randn(y.shape, generator=generator).to(y.dtype) for name, y in outputs.items()}
    return _gradients(sources, outputs, upstream), upstream


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _gradients(
    sources: Mapping[str, Any], outputs: Mapping[str, Tensor], upstream: Mapping[str, Tensor]
) -> dict[str, Any]:
    if live := [name for name, output in outputs.items() if output.requires_grad]:
        torch.autograd.backward(
            [outputs[name] for name in live], [upstream[name] for name in live], inputs=tree_leaves(sources)
        )
    return {
        gradient_name(name): tree_map(lambda x: torch.zeros_like(x) if x.grad is None else x.grad, source)
        for name, source in sources.items()
    }
