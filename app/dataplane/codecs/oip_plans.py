"""Validates all of a `/v2` inference request but its tensors' values. Clients repeat that part, so it is cached."""

from __future__ import annotations

import math
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from app.dataplane.codecs.json_depth import check_depth
from app.dataplane.codecs.oip_tensors import DATATYPES, is_expressible
from app.dataplane.sequences import check_has_state
from app.dataplane.types import RequestedOutput, check_outputs
from app.errors import bad_request
from engine.errors import excerpt
from engine.store.reader import StoredModel
from engine.tensors.dtypes import DTYPES
from engine.tensors.json_in import MAX_RANK, parse_json
from engine.tensors.ports import TensorSpec, check_names, check_shapes, check_size, invalid_input, show_shape
from engine.tensors.triton_config import TensorConfig

EXAMPLE = '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}'
_MAX_CACHED_BYTES = 2048


class PlannedInput(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    binary_size: int | None
    port: str
    """The model's own name for it, which a Triton config may hide."""
    reshape: tuple[int, ...] | None = None


class Plan(NamedTuple):
    inputs: list[PlannedInput]
    binary_size: int
    wanted: tuple[str, ...]
    """The model's own names for the outputs to compute."""
    outputs: list[RequestedOutput]
    timeout: float | None
    id: str | None


def plan_for(model: StoredModel, skeleton: bytes, max_depth: int, max_tensor_mb: int, in_sequence: bool) -> Plan:
    """`skeleton` is the request's JSON, without any `data` or the parameters of its sequence."""
    plan = _cached_plan if len(skeleton) <= _MAX_CACHED_BYTES else _plan
    return plan(model, skeleton, max_depth, max_tensor_mb, in_sequence)


def _plan(model: StoredModel, skeleton: bytes, max_depth: int, max_tensor_mb: int, in_sequence: bool) -> Plan:
    check_depth(skeleton, "The request body", max_depth)
    request = parse_json(skeleton, "The request body")
    if not isinstance(request, dict) or not _is_named_list(request.get("inputs")):
        raise bad_request(f"Expected 'inputs' as a list of objects that each have a 'name', as in {EXAMPLE}.")
    if not isinstance(request.get("id") or "", str):
        raise bad_request(f"'id' must be text, not {excerpt(request['id'])}.")
    parameters = _parameters(request)
    if in_sequence:
        check_has_state(model)
    elif model.triton and model.triton.takes_sequences:
        raise bad_request("The model's config has sequence_batching, so a request needs a sequence_id that is not 0.")
    specs = {
        spec.name: spec for spec in (model.sequence_inputs if in_sequence and not model.triton else model.v2_inputs)
    }
    check_names([*specs.values()], _distinct_names(request["inputs"], "input"))
    inputs = [_plan_input(specs[entry["name"]], entry, max_tensor_mb) for entry in request["inputs"]]
    check_shapes([*specs.values()], {each.name: SimpleNamespace(shape=each.shape) for each in inputs})
    if config := model.triton:
        tensors = {each.name: each for each in config.inputs}
        inputs = [
            each._replace(port=tensors[each.name].port, reshape=config.model_shape(tensors[each.name], each.shape))
            for each in inputs
        ]
        check_shapes(model.inputs, {each.port: SimpleNamespace(shape=each.reshape) for each in inputs})
    outputs = _plan_outputs(model, request.get("outputs"), bool(parameters.get("binary_data_output")), in_sequence)
    microseconds = _whole_number(parameters, "timeout")
    return Plan(
        inputs,
        sum(each.binary_size or 0 for each in inputs),
        tuple(dict.fromkeys(output.port for output in outputs)),
        outputs,
        microseconds / 1e6 if microseconds else None,
        request.get("id") or None,
    )


_cached_plan = lru_cache(maxsize=1024)(_plan)


def _plan_input(spec: TensorSpec, entry: dict[str, Any], limit_mb: int) -> PlannedInput:
    name = spec.name
    shape: Any = entry.get("shape")
    _check_expressible(spec)
    if entry.get("datatype") != DATATYPES[spec.dtype]:
        raise invalid_input(
            f"Input {name!r} expects datatype {DATATYPES[spec.dtype]} but got {excerpt(entry.get('datatype'))}."
        )
    is_shape = isinstance(shape, list) and len(shape) <= MAX_RANK and all(type(n) is int and n >= 0 for n in shape)
    if not is_shape or math.prod(filter(None, shape)) >= 2**56:
        raise invalid_input(f"The shape of input {name!r} must list its sizes, as in [1, 4].")
    sizes = tuple(shape)
    check_size(name, sizes, spec.dtype, limit_mb)
    size, needed = _whole_number(_parameters(entry), "binary_data_size"), math.prod(sizes) * DTYPES[spec.dtype].itemsize
    if size not in (None, needed) and spec.dtype != "string":
        raise invalid_input(
            f"Input {name!r} has shape {show_shape(sizes)}, which takes {needed} bytes as {DATATYPES[spec.dtype]}, "
            f"but {size} were given."
        )
    return PlannedInput(name, spec.dtype, sizes, size, name)


def _plan_outputs(
    model: StoredModel, entries: Any, binary_by_default: bool, in_sequence: bool
) -> list[RequestedOutput]:
    by_name = {spec.name: spec for spec in model.v2_outputs}
    if not entries:
        hidden = model.state.values() if in_sequence and not model.triton else ()
        usual = [spec for spec in by_name.values() if spec.name not in hidden]
        entries = [{"name": spec.name} for spec in [*filter(is_expressible, usual)] or usual]
    if not _is_named_list(entries):
        raise bad_request("'outputs' must be a list of objects that each have a 'name'.")
    check_outputs(by_name, _distinct_names(entries, "output"))
    tensors = {each.name: each for each in model.triton.outputs} if model.triton else {}
    is_batched, outputs = _has_batch_axis(model), []
    for entry in entries:
        spec, parameters = by_name[entry["name"]], _parameters(entry)
        _check_expressible(spec)
        classes = _whole_number(parameters, "classification") or 0
        if classes and spec.dtype in ("string", "bool"):
            raise invalid_input(f"Output {spec.name!r} is {DATATYPES[spec.dtype]}, but classification needs scores.")
        tensor = tensors.get(spec.name) or TensorConfig(spec.name, spec.name, ())
        reshape = None if tensor.reshape is None else (tensor.reshape, tensor.dims)
        is_binary, labels = bool(parameters.get("binary_data", binary_by_default)), tensor.labels if classes else ()
        outputs.append(RequestedOutput(spec.name, tensor.port, is_binary, is_batched, reshape, classes, labels))
    return outputs


def _has_batch_axis(model: StoredModel) -> bool:
    """Whether axis 0 counts examples. It ignores whether batching is turned off, which must not change answers."""
    if model.triton:
        return model.triton.max_batch_size > 0
    if model.servable.runtime != "torch":
        return model.has_independent_rows
    # PyTorch models are not analysed for independent rows. This is Triton's rule for a model without a config,
    # limited to outputs of rank 2 or more.
    shapes = [spec.shape for spec in (*model.inputs, *model.outputs)]
    is_free = all(shape is None or (shape and not isinstance(shape[0], int)) for shape in shapes)
    return is_free and all(spec.shape is None or len(spec.shape) > 1 for spec in model.outputs)


def _check_expressible(spec: TensorSpec) -> None:
    if not is_expressible(spec):
        raise invalid_input(f"{spec.name!r} is a {spec.kind} of {spec.dtype}, which /v2 cannot carry. Use POST /infer.")


def _is_named_list(entries: Any) -> bool:
    return isinstance(entries, list) and all(isinstance(e, dict) and isinstance(e.get("name"), str) for e in entries)


def _distinct_names(entries: list[dict[str, Any]], what: str) -> list[str]:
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
        raise bad_request("Shared memory is not supported. Send the tensors in the request, as binary data.")
    return parameters


def _whole_number(parameters: dict[str, Any], name: str) -> int | None:
    value = parameters.get(name)
    if value is not None and not (type(value) is int and 0 <= value < 2**64):
        raise bad_request(f"The parameter {name!r} must be a whole number, not {excerpt(value)}.")
    return value
