"""Reads an uploaded ONNX file, and refuses one that is not whole, valid and self-contained."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from engine.errors import Code, GraphferryError, summarise


def invalid(detail: str) -> GraphferryError:
    return GraphferryError(Code.INVALID_MODEL, detail)


def read_onnx(path: Path) -> onnx.ModelProto:
    """Local functions come back inlined, so that later steps see every node."""
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise invalid(
            f"The file starts like an ONNX model, but its {path.stat().st_size} bytes are not a whole one: "
            "it is truncated or damaged. Copy or download it again."
        ) from None
    if not proto.HasField("graph") or not proto.opset_import:
        missing = "opset" if proto.HasField("graph") else "graph"
        raise invalid(f"The file starts like an ONNX model, but has no {missing}: it may be truncated. Copy it again.")
    for entry in proto.opset_import:
        entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
    _refuse_outside_parts(proto)
    # The checker wants a shape on every input and output, though ONNX allows an unknown rank.
    ports = (
        port.type.tensor_type for port in (*proto.graph.input, *proto.graph.output) if port.type.HasField("tensor_type")
    )
    shapeless = [port for port in ports if not port.HasField("shape")]
    for port in shapeless:
        port.shape.SetInParent()
    try:
        onnx.checker.check_model(proto)
        for port in shapeless:
            port.ClearField("shape")
        return onnx.inliner.inline_local_functions(proto) if proto.functions else proto
    except (onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        raise invalid(f"The file is not valid ONNX: {summarise(error)}. Export the model again.") from None


def opset_of(proto: onnx.ModelProto) -> int | None:
    return next((int(entry.version) for entry in proto.opset_import if not entry.domain), None)


def with_opset(proto: onnx.ModelProto, opset: int | None) -> onnx.ModelProto:
    if opset is not None and opset != opset_of(proto):
        try:
            proto = onnx.version_converter.convert_version(proto, opset)
        except Exception as error:  # the converter's exceptions share no base class
            detail = f"The model has opset {opset_of(proto)}, and cannot be converted to {opset}: {summarise(error)}."
            raise GraphferryError(Code.BAD_REQUEST, f"{detail} Leave 'opset' out, or choose another.") from None
    # onnx writes its newest IR version whatever the model uses, and ONNX Runtime refuses one that it does not know.
    # Before version 4, each new constant would have to be an input too.
    try:
        needed = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    except ValueError:
        needed = proto.ir_version
    proto.ir_version = max(4, min(proto.ir_version, max(10, needed)))
    return proto


def _messages(message: Any) -> Iterator[Any]:
    """Every message inside this one. It never reads a tensor's data."""
    yield message
    if not isinstance(message, onnx.TensorProto | onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for item in value if field.is_repeated else [value]:
                    yield from _messages(item)


def _is_known(node: onnx.NodeProto) -> bool:
    if node.domain == "com.microsoft":  # ONNX Runtime's own, but an EPContext node carries a program for it to load
        return node.op_type != "EPContext"
    return bool(onnx.defs.has(node.op_type, "" if node.domain == "ai.onnx" else node.domain))


def _refuse_outside_parts(proto: onnx.ModelProto) -> None:
    local = {(function.domain, function.name) for function in proto.functions}
    foreign: dict[str, dict[str, Any]] = {}
    for message in _messages(proto):
        if isinstance(message, onnx.TensorProto) and message.data_location == onnx.TensorProto.EXTERNAL:
            raise invalid(
                f"The model keeps weights ({message.name!r}) in a separate data file, which was not sent. "
                "Make it one file with onnx.save(onnx.load('model.onnx'), 'whole.onnx')."
            )
        if isinstance(message, onnx.NodeProto):
            if not all(isinstance(text, str) for text in (message.name, message.domain, message.op_type)):
                raise invalid("A node's name is not UTF-8 text, so the file is damaged. Copy or export it again.")
            if (message.domain, message.op_type) not in local and not _is_known(message):
                name = f"{message.domain}::{message.op_type}".lstrip(":")
                foreign.setdefault(name, {"op": name, "count": 0, "module": "", "source": message.name})["count"] += 1
    if foreign:
        raise GraphferryError(
            Code.UNSUPPORTED_OP,
            f"The model uses operators that are not standard: {', '.join(foreign)}. Export it with standard ones.",
            unsupported=list(foreign.values()),
        )
