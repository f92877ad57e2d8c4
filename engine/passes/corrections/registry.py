"""Which functions correct each operator."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import wraps

import onnx_ir as ir

from engine.graph.builder import Builder
from engine.passes.nodes import NoExactFormError
from engine.passes.rewriter import Replacement

CORRECTIONS: dict[str, list[Replacement]] = {}
"""By operator. One from another domain is named like `com.microsoft::QuickGelu`."""
_FINAL = "graphferry.final"


def corrects(*op_types: str, dtypes: Collection[ir.DataType] = ()) -> Callable[[Replacement], Replacement]:
    """Registers a correction. With `dtypes`, it sees only the nodes whose first input has one of them."""

    def register(function: Replacement) -> Replacement:
        @wraps(function)
        def of_dtypes(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
            first = next(iter(node.inputs), None)
            return function(build, node) if first is not None and first.dtype in dtypes else []

        for op_type in op_types:
            CORRECTIONS.setdefault(op_type, []).append(of_dtypes if dtypes else function)
        return function

    return register


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def correct(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """New values for the node's outputs, or none where its kernel is right."""
    functions = () if is_final(node) else CORRECTIONS.get(operator_name(node), ())
    results = next(filter(None, (function(build, node) for function in functions)), [])
    if build.opset < 8 and any(new.op_type in ("Min", "Max") for new in build.nodes):  # they did not broadcast
        raise NoExactFormError(f"opset {build.opset} cannot correct it")
    return results


def final(value: ir.Value) -> ir.Value:
    """Exempts the node that makes `value` from correction. Every other new node is corrected in its turn."""
    node = value.producer()
    assert node is not None
    node.meta[_FINAL] = True
    return value


def is_final(node: ir.Node) -> bool:
    return _FINAL in node.meta
