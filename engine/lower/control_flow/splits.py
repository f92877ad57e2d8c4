"""Splits a tensor into a number of pieces that is known only at run time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.lower.control_flow.bodies import select
from engine.lower.control_flow.lattice import AbstractValue, AnyNumber, AnyTensor, Boundary, abstract_contents
from engine.lower.control_flow.lists import length, sequence_from, vector
from engine.lower.control_flow.packing import as_value, new_dynamic_list
from engine.lower.rules.helpers import is_taped, likely
from engine.lower.rules.script_scalars import as_opaque
from engine.lower.tracing.tracer import current


def rows(x: Tensor, dim: int) -> list[Any]:
    """`unbind` along a dynamic axis."""
    stack = x.movedim(dim, 0).clone() if is_taped() and x.is_floating_point() else None
    with current().taping(None):
        pieces = _pieces(x, dim, x.shape[dim], [], sequence_from("SplitToSequence", as_value(x), axis=dim, keepdims=0))
    pieces[0].stack = stack
    return pieces


def chunks(x: Tensor, size: Any, dim: int) -> list[Any]:
    """`split` along a dynamic axis. PyTorch splits an empty axis into one piece."""
    value, total = as_value(x), as_opaque(x.shape[dim])
    (sequence,) = select(
        total == 0,
        lambda: [sequence_from("SequenceConstruct", value)],
        lambda: [sequence_from("SplitToSequence", value, as_value(size), axis=dim)],
    )
    piece = AnyNumber(int, natural=True, may_be_one=True, likely=likely(size))
    return _pieces(x, dim, torch.sym_max(1, (total + size - 1) // size), [piece], sequence)


def sections(x: Tensor, sizes: list[Any], dim: int) -> list[Any]:
    """`split` by a list of sizes whose length varies."""
    sequence = sequence_from("SplitToSequence", as_value(x), as_value(vector(sizes)), axis=dim)
    piece = AnyNumber(int, natural=True, may_be_one=True, likely=likely(x.shape[dim]))
    return _pieces(x, dim, length(sizes), [piece], sequence)


def _pieces(x: Tensor, dim: int, count: Any, sizes: list[AbstractValue], sequence: ir.Value) -> list[Any]:
    """A dynamic list of `count` pieces of `x`. In each piece's shape, `sizes` replaces axis `dim`."""
    whole = abstract_contents(x, Boundary.here())
    assert isinstance(whole, AnyTensor)
    dim %= x.ndim
    piece = replace(whole, shape=(*whole.shape[:dim], *sizes, *whole.shape[dim + 1 :]))
    return [new_dynamic_list(piece, count, [sequence])]
