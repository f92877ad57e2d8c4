"""Builds the errors for an ONNX upload that cannot be served."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx
import onnx_ir as ir

from engine.errors import Code, GraphferryError, summarise

MALFORMED = (
    onnx.checker.ValidationError, onnx.shape_inference.InferenceError, LookupError, RuntimeError, TypeError, ValueError,
)  # fmt: skip
"""The exceptions that onnx and onnx-ir raise for a malformed model."""


def invalid(detail: str) -> GraphferryError:
    return GraphferryError(Code.INVALID_MODEL, detail)


def malformed(error: BaseException) -> GraphferryError:
    while error.__cause__:
        error = error.__cause__
    return invalid(f"The file is not valid ONNX: {summarise(error)}. Export the model again.")


def unsupported_entries(nodes: Iterable[ir.Node | onnx.NodeProto]) -> list[dict[str, Any]]:
    """Groups the nodes by operator, for the `unsupported` field of an `unsupported_op` error."""
    entries: dict[str, dict[str, Any]] = {}
    for node in nodes:
        name = f"{node.domain}::{node.op_type}".removeprefix("::")
        entries.setdefault(name, {"op": name, "count": 0, "module": "", "source": node.name or ""})["count"] += 1
    return list(entries.values())


def unsupported(nodes: Iterable[ir.Node | onnx.NodeProto], fault: str, remedy: str) -> GraphferryError:
    entries = unsupported_entries(nodes)
    names = ", ".join(entry["op"] for entry in entries[:20])
    return GraphferryError(Code.UNSUPPORTED_OP, f"The model uses {fault}: {names}. {remedy}", unsupported=entries)


class NotConvertibleError(Exception):
    """These nodes cannot be expressed in the target opset."""

    def __init__(self, nodes: Iterable[ir.Node], reason: str) -> None:
        super().__init__(reason)
        self.nodes = list(nodes)


def rank_of(node: ir.Node, position: int) -> int:
    """The rank of an input, where an opset conversion needs it. Raises if the file does not give it."""
    value = node.inputs[position]
    if value is None or value.shape is None:
        raise NotConvertibleError([node], "that depends on a rank which the file does not give")
    return len(value.shape)
