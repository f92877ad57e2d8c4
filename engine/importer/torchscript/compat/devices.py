"""Rewrites the devices that are hard-coded in a model's code. Loading moves only its tensors."""

from __future__ import annotations

from typing import Any

import torch

from engine.importer.torchscript.compat.graphs import Site, sites

_DEVICE_FROM_ELSEWHERE = ("prim::GetAttr", "aten::device", "aten::__getitem__", "prim::unchecked_cast")
"""Nodes that may give a device that is stored in an attribute or parsed from a string."""


def move(unit: Any, target: torch.device) -> None:
    """Replaces every accelerator with `target`, and the CPU too if the model names no other device.

    A model that names both has chosen the CPU for some of its work, and that choice is kept.
    """
    everywhere = sites(unit)
    named = {s: s.node.output().toIValue() for s in everywhere if s.kind == "prim::Constant" and _gives_device(s)}
    leaves_cpu = (
        target.type != "cpu"
        and all(device.type == "cpu" for device in named.values())
        and not any(site.kind == "aten::cuda" for site in everywhere)
    )
    for site in everywhere:
        kind = site.kind
        if site in named:
            if leaves_cpu or named[site].type != "cpu":
                site.replace(target)
        elif kind in _DEVICE_FROM_ELSEWHERE and _gives_device(site):
            site.replace(target)
        elif kind == "aten::cuda" or (kind == "aten::cpu" and leaves_cpu):
            site.replace(site.call("aten::to", site.node.inputsAt(0), target))
        elif kind == "aten::pin_memory":
            site.replace(site.node.inputsAt(0))
        elif kind == "aten::_pack_padded_sequence" and target.type != "cpu":  # it takes lengths only from the CPU
            site.set_argument("lengths", site.call("aten::cpu", site.arguments["lengths"]))
        elif kind.startswith("aten::"):
            _move_result(site, target, leaves_cpu)


def _gives_device(site: Site) -> bool:
    return bool(site.node.outputsSize() == 1 and site.node.output().type().kind() == "DeviceObjType")


def _move_result(site: Site, target: torch.device, leaves_cpu: bool) -> None:
    arguments = site.arguments
    if "device" not in arguments:
        return
    kinds = {name: value.type().kind() for name, value in arguments.items()}
    if kinds.get("pin_memory", "NoneType") != "NoneType" and arguments["pin_memory"].toIValue() is not False:
        site.set_argument("pin_memory", False)
    # Without a device, `zeros` is on the CPU, but `zeros_like` follows its argument.
    on_cpu = kinds["device"] == "NoneType" and "TensorType" not in kinds.values()
    if kinds["device"] == "OptionalType" or (on_cpu and leaves_cpu):
        site.set_argument("device", target)
