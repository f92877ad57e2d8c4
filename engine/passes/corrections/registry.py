"""The registry of corrections, by operator."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import wraps

import onnx_ir as ir

from engine.graph.builder import Builder
from engine.passes.nodes import NoExactFormError, operator_name
from engine.passes.rewriter import Replacement

CORRECTIONS: dict[str, list[Replacement]] = {}
"""Keyed by op type. Operators of other domains are written like `com.microsoft::QuickGelu`."""
_FINAL = "graphferry.final"
Values = Sequence[ir.Value]


def corrects(*op_types: str, dtypes: Collection[ir.DataType] = ()) -> Callable[[Replacement], Replacement]:
    """Registers a correction. With `dtypes`, it sees only the nodes whose first input has one of them."""

    def register(function: Replacement) -> Replacement:
        @wraps(function)
        def of_dtypes(build: Builder, node: ir.Node) -> Values:
            first = next(iter(node.inputs), None)
            return function(build, node) if first is not None and first.dtype in dtypes else []

        for op_type in op_types:
            CORRECTIONS.setdefault(op_type, []).append(of_dtypes if dtypes else function)
        return function

    return register


def correct(build: Builder, node: ir.Node) -> Values:
    """Applies the first correction that matches. Returns the new outputs, or nothing if the kernel is right."""
    functions = () if is_final(node) else CORRECTIONS.get(operator_name(node), ())
    results = next(filter(None, (function(build, node) for function in functions)), [])
    if build.opset < 8 and any(new.op_type in ("Min", "Max") for new in build.nodes):  # no broadcasting before opset 8
        raise NoExactFormError(f"opset {build.opset} cannot correct it")
    return results


def final(value: ir.Value) -> ir.Value:
    """Exempts the producer of `value` from correction. All other nodes that a correction adds are corrected too."""
    node = value.producer()
    assert node is not None
    node.meta[_FINAL] = True
    return value


def is_final(node: ir.Node) -> bool:
    return _FINAL in node.meta
