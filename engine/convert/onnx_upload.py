"""An uploaded ONNX model: checked, shape-inferred, legalised and proven to load."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from engine.convert.result import Converted
from engine.describe import describe, port
from engine.errors import Code, GraphferryError, summarise
from engine.lower.finish import finish, serialise
from engine.options import Declared, Options
from engine.runtimes.onnx_runtime import Session
from engine.tensors.files import read_arguments
from engine.tensors.json_in import read_inputs
from engine.tensors.ports import Port, check_shapes, invalid_input, show_shape

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_PLACEHOLDER_AXES = (None, "", "?", "-1", "None", "N/A")


def convert_onnx(path: Path, options: Options, examples: Sequence[bytes]) -> Converted:
    model = _load(path, options.opset)
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    _apply_signature(inputs, options.signature)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    _check_slopes(model)
    warnings = finish(model)
    content = serialise(model)
    description = describe(model)
    del model
    try:
        session = Session(content)
    except GraphferryError as error:
        raise _invalid(f"{error.detail} Export the model again, with an opset from 13 to 23.") from None

    ports = [Port.from_json(entry) for entry in description["inputs"]]
    for number, example in enumerate(examples, 1):
        values = read_inputs(ports, read_arguments(example, [entry.name for entry in ports], f"Example {number}"))
        check_shapes(ports, values)
        session.run(values)
    detail = "An ONNX upload has no PyTorch original to compare with. It was checked, and ONNX Runtime loads it."
    report = {"status": "skipped", "runs": len(examples), "detail": detail}
    return Converted(content, {**description, "constraints": [], "verification": report, "warnings": warnings})


def _invalid(detail: str) -> GraphferryError:
    return GraphferryError(Code.INVALID_MODEL, detail)


def _load(path: Path, opset: int | None) -> ir.Model:
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise _invalid(
            f"The file starts like an ONNX model, but its {path.stat().st_size} bytes are not a whole one: "
            "it is truncated or damaged. Copy or download it again."
        ) from None
    if not proto.HasField("graph") or not proto.opset_import:
        missing = "opset" if proto.HasField("graph") else "graph"
        raise _invalid(
            f"The file starts like an ONNX model, but has no {missing}: it may be truncated. Copy or export it again."
        )
    _refuse_outside_parts(proto)
    try:
        onnx.checker.check_model(proto)
        own = next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), None)
        if opset not in (None, own):
            proto = _with_opset(proto, own, opset)
        # onnx writes its newest IR version whatever the model uses, and ONNX Runtime refuses one that it does not know.
        proto.ir_version = min(proto.ir_version, max(10, onnx.helper.find_min_ir_version_for(proto.opset_import, True)))
        model = ir.from_proto(proto)
    except (onnx.checker.ValidationError, ValueError, RuntimeError, TypeError) as error:
        raise _invalid(
            f"The file is not valid ONNX: {summarise(error.__cause__ or error)}. Export the model again."
        ) from None
    model.ir_version = max(model.ir_version, 4)  # before 4, each new constant would have to be an input too
    return model


def _with_opset(proto: onnx.ModelProto, own: int | None, opset: Any) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(proto, opset)
    except Exception as error:  # the converter's exceptions share no base class
        raise GraphferryError(
            Code.BAD_REQUEST,
            f"The model has opset {own}, and cannot be converted to {opset}: {summarise(error)}. Leave 'opset' out.",
        ) from None


def _messages(message: Any) -> Iterator[Any]:
    """Every message inside this one. It never reads a tensor's data."""
    yield message
    if not isinstance(message, onnx.TensorProto | onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for item in value if field.is_repeated else [value]:
                    yield from _messages(item)


def _refuse_outside_parts(proto: onnx.ModelProto) -> None:
    local = {function.domain for function in proto.functions}
    foreign: dict[str, dict[str, Any]] = {}
    for message in _messages(proto):
        if isinstance(message, onnx.TensorProto) and message.data_location == onnx.TensorProto.EXTERNAL:
            raise _invalid(
                f"The model keeps weights ({message.name!r}) in a separate data file, which was not sent. "
                "Make it one file with onnx.save(onnx.load('model.onnx'), 'whole.onnx')."
            )
        if isinstance(message, onnx.NodeProto) and message.domain not in (*_STANDARD_DOMAINS, *local):
            name = f"{message.domain}::{message.op_type}"
            # ONNX Runtime's own fused operators are fine, but an EPContext node carries a program for it to load.
            if message.domain != "com.microsoft" or message.op_type == "EPContext":
                foreign.setdefault(name, {"op": name, "count": 0, "module": "", "source": message.name})["count"] += 1
    if foreign:
        raise GraphferryError(
            Code.UNSUPPORTED_OP,
            f"The model uses operators that ONNX Runtime does not have: {', '.join(foreign)}. "
            "Export it with standard operators.",
            unsupported=list(foreign.values()),
        )


def _apply_signature(inputs: Sequence[ir.Value], signature: Sequence[Declared]) -> None:
    """Names every free axis. A signature may rename inputs and axes, and fix free axes."""
    if len(signature) > len(inputs):
        raise invalid_input(f"'signature' has {len(signature)} entries, but the model has {len(inputs)} inputs.")
    for value, entry in zip(inputs, [*signature, *[Declared()] * len(inputs)], strict=False):
        own = port(value)
        value.name = entry.name or own.name
        if entry.dtype not in (None, own.dtype) or (entry.shape and own.shape and len(entry.shape) != len(own.shape)):
            raise invalid_input(
                f"'signature' gives {entry.dtype or own.dtype} {show_shape(entry.shape or ())} for input {own}."
            )
        if own.shape is None or own.kind != "tensor":
            continue
        axes = [f"{value.name}_{i}" if str(axis) in _PLACEHOLDER_AXES else axis for i, axis in enumerate(own.shape)]
        for index, (have, want) in enumerate(zip(axes, entry.shape or (), strict=False)):
            if isinstance(have, int) and want != have:
                code = Code.INVALID_INPUT if isinstance(want, int) else Code.SHAPE_NOT_DYNAMIC
                raise GraphferryError(
                    code,
                    f"The file fixes axis {index} of input {own} at {have}, but 'signature' "
                    f"gives {want or 'a free axis'}. "
                    "Export the model again with that axis free.",
                )
            axes[index] = have if want is None else want
        value.shape = ir.Shape(axes)


def _check_slopes(model: ir.Model) -> None:
    """ONNX Runtime loads a PRelu whose slope does not fit, and then fails, or stretches the input to fit."""
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.op_type != "PRelu" or node.domain:
            continue
        x, slope = (None if value is None else port(value).shape for value in node.inputs)
        if x is None or slope is None:
            continue
        pairs = zip(reversed(x), reversed(slope), strict=False)
        if len(slope) > len(x) or any(isinstance(a, int) and isinstance(b, int) and b not in (1, a) for a, b in pairs):
            hint = f" For one slope per channel, give it shape {show_shape([slope[0], *[1] * (len(x) - 2)])}."
            raise _invalid(
                f"The PRelu node {node.name or node.outputs[0].name!r} has a slope of shape "
                f"{show_shape(slope)}, which cannot "
                f"broadcast to its input of shape {show_shape(x)}: ONNX lines shapes up from the last axis."
                + (hint if len(slope) == 1 and len(x) > 2 and slope[0] == x[1] else " Reshape the slope to fit.")
            )
