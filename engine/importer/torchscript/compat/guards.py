"""Adds checks before the operators whose kernels go outside their tensors, and may crash, on a bad argument."""

from __future__ import annotations

from typing import Any

from engine.importer.torchscript.compat.graphs import sites

_SEGMENTS = """
def checked(data: Tensor, given: Tensor) -> Tensor:
    assert bool(((given >= 0) & ({} <= data.size(given.dim() - 1))).all()), "a segment is out of range"
    return given
"""
_PIVOTS = """
def checked(factors: Tensor, given: Tensor) -> Tensor:
    opens = (given < 0).cumsum(-1) % 2 == 1
    closed = opens.logical_not() | (torch.constant_pad_nd(given, [0, 1])[..., 1:] == given)
    assert bool((closed & (given != 0) & (given.abs() <= factors.size(-1))).all()), "the pivots are not valid"
    return given
"""
GUARDS = {
    "segment_reduce": {"offsets": _SEGMENTS.format("given"), "lengths": _SEGMENTS.format("given.cumsum(-1)")},
    "linalg_ldl_solve": {"pivots": _PIVOTS},
}
"""By operator and argument: a function of the first argument and that one, which returns it or raises."""


def add_guards(unit: Any) -> None:
    for site in sites(unit):
        for name, source in GUARDS.get(site.kind.removeprefix("aten::"), {}).items():
            if (given := site.arguments[name]).type().kind() == "TensorType":
                site.set_argument(name, site.inline(source, site.node.inputsAt(0), given))
