"""An uploaded ONNX model: checked, shape-inferred, legalised and proven to load."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.convert.onnx_file import invalid, opset_of, read_onnx, with_opset
from engine.convert.result import Converted
from engine.describe import describe, dtype_name, port
from engine.errors import Code, GraphferryError, summarise
from engine.lower.finish import finish, serialise
from engine.options import DEFAULT_OPSET, Declared, Options
from engine.runtimes.onnx_runtime import OnnxFiles, Session
from engine.tensors.dtypes import DTYPES
from engine.tensors.files import read_arguments
from engine.tensors.json_in import read_inputs
from engine.tensors.ports import Axis, Port, check_shapes, invalid_input, show_shape

_PLACEHOLDER_AXES = ("None", "", "?", "-1", "N/A")
_OLDEST_GOOD_OPSET, _NEWEST_GOOD_OPSET = 13, 26
_NOT_SERVED = ("complex64", "complex128", "float4e2m1", "int4", "uint4", "int2", "uint2")


def convert_onnx(path: Path, options: Options, examples: Sequence[bytes]) -> Converted:
    proto = read_onnx(path)
    own = opset_of(proto) or DEFAULT_OPSET
    usual = min(max(own, _OLDEST_GOOD_OPSET), _NEWEST_GOOD_OPSET)
    # An opset that ONNX Runtime does not read, or in which digits would be lost, gets a second try in a usual one.
    outcomes: list[tuple[Converted, Session]] = []
    failures = []
    for opset in dict.fromkeys([options.opset] if options.opset else [own, usual]):
        try:
            outcomes.append(_prepare(with_opset(proto, opset), options.signature))
            if not outcomes[-1][0].description["warnings"]:
                break
        except GraphferryError as error:
            failures.append(error)
    if not outcomes:
        raise failures[0]
    converted, session = outcomes[-1]

    ports = [Port.from_json(entry) for entry in converted.description["inputs"]]
    for number, example in enumerate(examples, 1):
        values = read_inputs(ports, read_arguments(example, [entry.name for entry in ports], f"Example {number}"))
        check_shapes(ports, values)
        session.run(values)
    detail = "An ONNX upload has no PyTorch original to compare with. It was checked, and ONNX Runtime loads it."
    converted.description["verification"] = {"status": "skipped", "runs": len(examples), "detail": detail}
    return converted


def _prepare(proto: onnx.ModelProto, signature: Sequence[Declared]) -> tuple[Converted, Session]:
    maps = {value.name: found for value in (*proto.graph.input, *proto.graph.output) if (found := _map_port(value))}
    if maps:  # onnx-ir has no map type, so such a model (a scikit-learn classifier, mostly) is served as it came
        if signature:
            raise invalid_input("A model with map inputs or outputs takes no 'signature'. Leave it out.")
        content, warnings = OnnxFiles(proto.SerializeToString()), []
        description = describe(_without_maps(content.graph, maps))
        for side in ("inputs", "outputs"):
            description[side] = [
                maps[entry["name"]].to_json() if entry["name"] in maps else entry for entry in description[side]
            ]
    else:
        model = _as_ir(proto)
        _apply_signature(model.graph, signature)
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        _check_slopes(model)
        warnings = finish(model, exact_halves=False)
        content, description = serialise(model), describe(model)
    for entry in (*description["inputs"], *description["outputs"]):
        if entry["dtype"] not in DTYPES or entry["dtype"] in _NOT_SERVED:
            raise invalid(
                f"{entry['name']!r} has dtype {entry['dtype']}, which cannot be served. Cast it in the model."
            )
    try:
        session = Session(content)
    except GraphferryError as error:
        raise invalid(f"{error.detail} Export the model again.") from None
    return Converted(content, {**description, "constraints": [], "warnings": warnings}), session


def _as_ir(proto: onnx.ModelProto) -> ir.Model:
    try:
        return ir.from_proto(proto)
    except (ValueError, RuntimeError, TypeError) as error:
        raise invalid(f"The file is not valid ONNX: {summarise(error.__cause__ or error)}. Export it again.") from None


def _map_port(value: onnx.ValueInfoProto) -> Port | None:
    """For a map, or a sequence of maps."""
    inner = value.type.sequence_type.elem_type if value.type.HasField("sequence_type") else value.type
    if not inner.HasField("map_type"):
        return None
    codes = (inner.map_type.key_type, inner.map_type.value_type.tensor_type.elem_type)
    key, dtype = (dtype_name(ir.DataType(code)) for code in codes)
    return Port(value.name, dtype, None, "map" if value.type.HasField("map_type") else "sequence", key=key)


def _without_maps(content: bytes, maps: Collection[str]) -> ir.Model:
    proto = onnx.shape_inference.infer_shapes(content)
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if value.name in maps or _map_port(value):
            value.ClearField("type")
    return _as_ir(proto)


def _apply_signature(graph: ir.Graph, signature: Sequence[Declared]) -> None:
    """Names every free axis. A signature may rename inputs and axes, and fix free axes."""
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    if len(signature) > len(inputs):
        raise invalid_input(f"'signature' has {len(signature)} entries, but the model has {len(inputs)} inputs.")
    values = [*inputs, *(value for node in graph for value in node.outputs)]
    renamed: dict[Axis, Axis] = dict.fromkeys(_PLACEHOLDER_AXES) | {-1: None}
    for value, entry in zip(inputs, [*signature, *[Declared()] * len(inputs)], strict=False):
        own = port(value)
        if entry.name not in (None, own.name) and entry.name in {
            *graph.initializers,
            *(other.name for other in values),
        }:
            raise invalid_input(f"'signature' names an input {entry.name!r}, but the model already uses that name.")
        value.name = entry.name or own.name
        other_rank = entry.shape is not None and own.shape is not None and len(entry.shape) != len(own.shape)
        if entry.dtype not in (None, own.dtype) or other_rank:
            given = f"{entry.dtype or own.dtype} {show_shape(entry.shape or ())}"
            raise invalid_input(f"'signature' gives {given} for input {own}.")
        if own.shape is not None and own.kind == "tensor":
            axes: list[Axis] = [
                f"{value.name}_{i}" if str(n) in _PLACEHOLDER_AXES else n for i, n in enumerate(own.shape)
            ]
            value.shape = ir.Shape(axes)
            renamed |= _renamed_axes(own, axes, entry.shape or ())
    for value in values:
        if (shape := port(value).shape) is not None:
            value.shape = ir.Shape([renamed.get(axis, axis) for axis in shape])


def _renamed_axes(own: Port, axes: Sequence[Axis], wanted: Sequence[Axis]) -> dict[Axis, Axis]:
    for index, (have, want) in enumerate(zip(axes, wanted, strict=False)):
        if isinstance(have, int) and want != have:
            raise GraphferryError(
                Code.INVALID_INPUT if isinstance(want, int) else Code.SHAPE_NOT_DYNAMIC,
                f"The file fixes axis {index} of input {own} at {have}, but 'signature' gives "
                f"{want or 'a free axis'}. Export the model again with that axis free.",
            )
    return {have: want for have, want in zip(axes, wanted, strict=False) if want is not None}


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
            raise invalid(
                f"The PRelu node {node.name or node.outputs[0].name!r} has a slope of shape "
                f"{show_shape(slope)}, which cannot "
                f"broadcast to its input of shape {show_shape(x)}: ONNX lines shapes up from the last axis."
                + (hint if len(slope) == 1 and len(x) > 2 and slope[0] == x[1] else " Reshape the slope to fit.")
            )
