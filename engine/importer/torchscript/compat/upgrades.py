"""Rewrites obsolete calls that PyTorch has no upgrader for, and tensors in oneDNN's opaque layout."""

from __future__ import annotations

from typing import Any

import torch

from engine.importer.torchscript.compat.graphs import sites
from engine.torch_private import buffers_of, children_of

_MASKS = {
    **{f"aten::masked_{name}": "mask" for name in ("fill", "fill_", "select", "scatter", "scatter_")},
    "aten::where": "condition",
}
_AS_COMPLEX = """
def as_complex(x: Tensor) -> Tensor:
    return x if x.is_complex() else torch.view_as_complex(x.contiguous())
"""


def upgrade(unit: Any) -> None:
    """Upgrades uint8 masks, and spectra that have a last axis of size 2 instead of complex numbers."""
    for site in sites(unit):
        if name := _MASKS.get(site.kind):
            site.set_argument(name, site.call("aten::to", site.arguments[name], torch.bool))
        elif site.kind == "aten::stft" and site.arguments["return_complex"].type().kind() == "NoneType":
            site.set_argument("return_complex", site.call("aten::is_complex", site.arguments["self"]))
        elif site.kind == "aten::istft":
            site.set_argument("self", site.inline(_AS_COMPLEX, site.arguments["self"]))
        elif site.kind == "aten::expand" and site.arguments["implicit"].toIValue():
            # Tracing once recorded a broadcast with the example's sizes. PyTorch's executor drops it too.
            site.replace(site.arguments["self"])


def make_dense(module: Any, unit: Any) -> None:
    """Undoes `torch.utils.mkldnn.to_mkldnn`, whose tensors only a few of the CPU's kernels take."""
    for site in sites(unit):
        match site.kind, list(site.node.inputs()):
            case "aten::to_mkldnn", [x, *_]:
                site.replace(site.call("aten::clone", x))
            case "aten::mkldnn_linear", given:
                site.replace(site.call("aten::linear", *given))
            case "aten::mkldnn_convolution", [x, weight, bias, padding, stride, dilation, groups]:
                params = stride, padding, dilation, False, padding, groups
                site.replace(site.call("aten::convolution", x, weight, bias, *params))
    _make_weights_dense(module)


def _make_weights_dense(module: Any) -> None:
    for name, tensor in buffers_of(module).items():
        if tensor is not None and tensor.is_mkldnn:
            module.setattr(name, tensor.to_dense())
    for _, child in children_of(module).items():
        _make_weights_dense(child)
