"""Checks all of an inference request but its tensors' values. A client repeats that part, so plans are kept."""

from __future__ import annotations

import math
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from app.dataplane.codecs.json_depth import check_depth
from app.dataplane.codecs.oip_tensors import DATATYPES, is_expressible
from app.http.errors import bad_request
from app.routes.oip_metadata import has_batch_axis
from engine.errors import excerpt
from engine.store.reader import StoredModel
from engine.tensors.dtypes import DTYPES
from engine.tensors.json_in import MAX_RANK, parse_json
from engine.tensors.ports import TensorSpec, check_names, check_shapes, check_size, invalid_input, show_shape
from engine.tensors.triton_config import TensorConfig

EXAMPLE = '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}'
_LONGEST_KEPT = 2048
Output = tuple[str, str, bool, Any, Any]
"""Its name, the model's name for it, whether it is binary, and if wanted the arguments of `reshaped` and `classify`."""


class Input(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    binary_size: int | None
    port: str
    """The model's name for it."""
    reshape: tuple[int, ...] | None = None


class Plan(NamedTuple):
    inputs: list[Input]
    binary_size: int
    wanted: tuple[str, ...]
    outputs: tuple[Output, ...]
    timeout: float | None
    id: str | None


def plan_for(model: StoredModel, outline: bytes, most_depth: int, tensor_mb: int) -> Plan:
    """`outline` is the request's JSON, without any `data`."""
    return (_kept_plan if len(outline) <= _LONGEST_KEPT else _plan)(model, outline, most_depth, tensor_mb)


def _plan(model: StoredModel, outline: bytes, most_depth: int, tensor_mb: int) -> Plan:
    check_depth(outline, "The request body", most_depth)
    request = parse_json(outline, "The request body")
    if not isinstance(request, dict) or not _is_named_list(request.get("inputs")):
        raise bad_request(f"Expected 'inputs' as a list of objects that each have a 'name', as in {EXAMPLE}.")
    if not isinstance(request.get("id") or "", str):
        raise bad_request(f"'id' must be text, not {excerpt(request['id'])}.")
    parameters = _parameters(request)
    if parameters.get("sequence_id"):
        raise bad_request("The server keeps no sequences. Send a model's state outputs back as its state inputs.")
    ports = {port.name: port for port in model.v2_inputs}
    check_names([*ports.values()], _distinct(request["inputs"], "input"))
    inputs = [_input(ports[entry["name"]], entry, tensor_mb) for entry in request["inputs"]]
    check_shapes([*ports.values()], {each.name: SimpleNamespace(shape=each.shape) for each in inputs})
    if config := model.triton:
        tensors = {each.name: each for each in config.inputs}
        inputs = [
            each._replace(port=tensors[each.name].port, reshape=config.model_shape(tensors[each.name], each.shape))
            for each in inputs
        ]
        check_shapes(model.inputs, {each.port: SimpleNamespace(shape=each.reshape) for each in inputs})
    outputs = _outputs(model, request.get("outputs"), bool(parameters.get("binary_data_output")))
    microseconds = _whole(parameters, "timeout")
    return Plan(
        inputs,
        sum(each.binary_size or 0 for each in inputs),
        tuple(dict.fromkeys(port for _, port, *_ in outputs)),
        outputs,
        microseconds / 1e6 if microseconds else None,
        request.get("id") or None,
    )


_kept_plan = lru_cache(maxsize=1024)(_plan)


def _input(port: TensorSpec, entry: dict[str, Any], limit_mb: int) -> Input:
    name = port.name
    shape: Any = entry.get("shape")
    _check_expressible(port)
    if entry.get("datatype") != DATATYPES[port.dtype]:
        raise invalid_input(
            f"Input {name!r} expects datatype {DATATYPES[port.dtype]} but got {excerpt(entry.get('datatype'))}."
        )
    is_shape = isinstance(shape, list) and len(shape) <= MAX_RANK and all(type(n) is int and n >= 0 for n in shape)
    if not is_shape or math.prod(filter(None, shape)) >= 2**56:
        raise invalid_input(f"The shape of input {name!r} must list its sizes, as in [1, 4].")
    sizes = tuple(shape)
    check_size(name, sizes, port.dtype, limit_mb)
    size, needed = _whole(_parameters(entry), "binary_data_size"), math.prod(sizes) * DTYPES[port.dtype].itemsize
    if size not in (None, needed) and port.dtype != "string":
        raise invalid_input(
            f"Input {name!r} has shape {show_shape(sizes)}, which takes {needed} bytes as {DATATYPES[port.dtype]}, "
            f"but its binary_data_size is {size}."
        )
    return Input(name, port.dtype, sizes, size, name)


def _outputs(model: StoredModel, entries: Any, is_binary: bool) -> tuple[Output, ...]:
    by_name = {port.name: port for port in model.v2_outputs}
    if not entries:
        ports = [port for port in by_name.values() if is_expressible(port)] or by_name.values()
        entries = [{"name": port.name} for port in ports]
    if not _is_named_list(entries):
        raise bad_request("'outputs' must be a list of objects that each have a 'name'.")
    if unknown := [name for name in _distinct(entries, "output") if name not in by_name]:
        known = ", ".join(map(repr, by_name))
        raise invalid_input(f"There is no output named {excerpt(unknown[0])}. The model gives {known}.")
    tensors = {each.name: each for each in model.triton.outputs} if model.triton else {}
    batches, outputs = has_batch_axis(model), []
    for entry in entries:
        port, parameters = by_name[entry["name"]], _parameters(entry)
        _check_expressible(port)
        classes = _whole(parameters, "classification") or 0
        if classes and port.dtype in ("string", "bool"):
            raise invalid_input(f"Output {port.name!r} is {DATATYPES[port.dtype]}, but classification needs scores.")
        tensor = tensors.get(port.name) or TensorConfig(port.name, port.name, ())
        reshape = None if tensor.reshape is None else (tensor.reshape, tensor.dims, batches)
        classification = (classes, batches, tensor.labels) if classes else None
        outputs.append(
            (port.name, tensor.port, bool(parameters.get("binary_data", is_binary)), reshape, classification)
        )
    return tuple(outputs)


def _check_expressible(port: TensorSpec) -> None:
    if not is_expressible(port):
        raise invalid_input(f"{port.name!r} is a {port.kind} of {port.dtype}, which /v2 cannot carry. Use POST /infer.")


def _is_named_list(entries: Any) -> bool:
    return isinstance(entries, list) and all(isinstance(e, dict) and isinstance(e.get("name"), str) for e in entries)


def _distinct(entries: list[dict[str, Any]], what: str) -> list[str]:
    names: dict[str, None] = {}
    for entry in entries:
        if entry["name"] in names:
            raise bad_request(f"The {what} {excerpt(entry['name'])} is listed twice. List it once.")
        names[entry["name"]] = None
    return list(names)


def _parameters(entry: dict[str, Any]) -> dict[str, Any]:
    parameters = entry.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise bad_request(f"'parameters' must be an object, not {excerpt(parameters)}.")
    if "shared_memory_region" in parameters:
        raise bad_request("Shared memory is not supported. Send the tensors in the body, as binary data.")
    return parameters


def _whole(parameters: dict[str, Any], name: str) -> int | None:
    value = parameters.get(name)
    if value is not None and not (type(value) is int and 0 <= value < 2**64):
        raise bad_request(f"The parameter {name!r} must be a whole number, not {excerpt(value)}.")
    return value
