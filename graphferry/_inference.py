"""Turns a call's arguments into a request, and the reply into arrays.

Numeric tensors travel as binary, over `/v2`. All else goes to `/infer` as JSON, and so does a value that does not fit
its input, so that the server says what is wrong with it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import httpx
import numpy as np

from graphferry._http import escaped
from graphferry._types import Model, Port, Result
from graphferry._values import Array, encode_image, is_tensor, numpy_dtype, to_array, to_json
from graphferry.errors import invalid_input

_DATATYPES = {
    "bool": "BOOL", "float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64",
    **{f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_DTYPES = {datatype: dtype for dtype, datatype in _DATATYPES.items()}
_JSON_LENGTH = "Inference-Header-Content-Length"
_PROCESSING = {"text": "text", "images": "image"}
_FIELDS = (*_PROCESSING, "truncate", "top_k", "outputs", "timeout")


@dataclass(frozen=True)
class Target:
    """The model that a reference meant when it was looked up."""

    reference: str
    model: Model
    version: str
    has_v2: bool = True
    """Whether `/v2` takes the model's own inputs under this reference."""
    unsent: frozenset[str] = frozenset()
    """The outputs that a reply leaves out unless they are asked for."""

    @classmethod
    def of(cls, reference: str, model: Model) -> Target:
        name, _, version = reference.partition(":")
        versions = [int(each.partition(":")[2]) for each in model.names if each.startswith(f"{name}:")]
        pinned = model.description.get("default_versions", {}).get(name)
        default = max(versions, default=1) if pinned is None else pinned
        return cls(reference, model, str(int(version or default)))

    def by_id(self) -> Target:
        return Target(self.model.id, self.model, "1")

    def for_sequence(self, reference: str) -> Target:
        """Keeps the reference, which a Triton config's state and controls belong to. State comes last by position."""
        state = self.model.description.get("state", {})
        model = replace(self.model, inputs=sorted(self.model.inputs, key=lambda port: port["name"] in state))
        return Target(reference, model, self.version, reference == self.reference, frozenset(state.values()))

    @property
    def usual_outputs(self) -> list[str]:
        return [port["name"] for port in self.model.outputs if port["name"] not in self.unsent]

    @property
    def v2_path(self) -> str:
        return f"/v2/models/{escaped(self.reference).replace(':', '/versions/')}"

    def is_described_by(self, metadata: Mapping[str, Any]) -> bool:
        """False if a Triton config gives the tensors other names or shapes on `/v2`."""

        def dims(port: Port) -> list[int]:
            return [-1] if port["shape"] is None else [n if isinstance(n, int) else -1 for n in port["shape"]]

        return all(
            [(port["name"], dims(port)) for port in ports if _is_binary(port)]
            == [(each["name"], each["shape"]) for each in metadata[side] if each["datatype"] in _DTYPES]
            for side, ports in (("inputs", self.model.inputs), ("outputs", self.model.outputs))
        )


def encode(
    target: Target, positional: Sequence[Any], keywords: Mapping[str, Any], sequence: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The path, content and headers of the request. `sequence` is as in `POST /infer`."""
    ports = {port["name"]: port for port in target.model.inputs}
    fields = {name: value for name, value in keywords.items() if value is not None and _is_field(target, name, value)}
    inputs = _by_name(ports, positional, {name: value for name, value in keywords.items() if name not in fields})
    if wanted := _wanted(target, keywords):
        fields["outputs"] = wanted
    names = set(wanted or target.usual_outputs)
    outputs = [port for port in target.model.outputs if port["name"] in names]
    has_v2 = target.has_v2 and not (sequence and sequence["id"] == 0)  # which is no id there
    fields |= {"sequence": sequence} if sequence else {}
    if has_v2 and fields.keys() <= {"outputs", "timeout", "sequence"} and all(map(_is_binary, outputs)):
        arrays = {name: _fitted(value, ports.get(name)) for name, value in inputs.items()}
        fitted = {name: array for name, array in arrays.items() if array is not None}
        if fitted and len(fitted) == len(inputs):
            return _binary_request(target, fitted, fields)
    if (images := fields.get("images")) is not None:
        fields["images"] = list(map(encode_image, images if isinstance(images, list | tuple) else [images]))
    if inputs or not fields.keys() & _PROCESSING.keys():
        fields["inputs"] = inputs
    content = json.dumps({"model": target.reference, **fields}, default=to_json, separators=(",", ":"))
    return {"path": "/infer", "content": content, "headers": {"Content-Type": "application/json"}}


def decode(target: Target, reply: httpx.Response, keywords: Mapping[str, Any]) -> Result | None:
    """None if another model answered than the one that the request was written for."""
    content = reply.content
    start = int(reply.headers.get(_JSON_LENGTH, len(content)))
    head, ports = json.loads(content[:start]), {port["name"]: port for port in target.model.outputs}
    if "model_version" not in head:
        if head["model"] != target.model.id:
            return None
        outputs = {name: _from_json(value, ports.get(name)) for name, value in head["outputs"].items()}
        return Result(outputs, head["model"], head.get("top"))
    if head["model_version"] != target.version or not all(entry["name"] in ports for entry in head["outputs"]):
        return None
    outputs = dict.fromkeys(_wanted(target, keywords) or target.usual_outputs)  # /v2 leaves an absent one out
    for entry in head["outputs"]:
        array = np.frombuffer(content, numpy_dtype(_DTYPES[entry["datatype"]]), math.prod(entry["shape"]), start)
        outputs[entry["name"]] = array.reshape(entry["shape"]).copy()  # the reply's bytes are read-only
        start += array.nbytes
    return Result(outputs, target.model.id)


def _wanted(target: Target, keywords: Mapping[str, Any]) -> list[str]:
    wanted = keywords.get("outputs") if _is_field(target, "outputs", None) else None
    return [wanted] if isinstance(wanted, str) else list(wanted or ())


def _is_binary(port: Port) -> bool:
    return "kind" not in port and port["dtype"] in _DATATYPES


def _is_field(target: Target, name: str, value: Any) -> bool:
    """Whether a keyword is a field of the request. A model's own input may be called `images` or `top_k`."""
    if name not in _FIELDS:
        return False
    if _PROCESSING.get(name) in target.model.description.get("processing", ()) and not is_tensor(value):
        return True
    return not _parts(name, [port["name"] for port in target.model.inputs])


def _parts(argument: str, names: Sequence[str]) -> list[str]:
    """The inputs that make up an argument."""
    return [name for name in names if f"{name}.".startswith(f"{argument}.")]


def _by_name(ports: Mapping[str, Port], positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    names = list(ports)
    if len(positional) == 1 and isinstance(lone := positional[0], Mapping):
        is_one_argument = names and ("." in names[0] or ports[names[0]].get("kind") == "map")
        if not is_one_argument or any(_parts(key, names) for key in lone):
            positional, named = (), {**lone, **named}
    arguments, free = [], names
    for value in positional:
        if not free:
            raise invalid_input(f"{len(positional)} inputs are too many. The model takes {', '.join(names) or 'none'}.")
        is_nested = "kind" not in ports[free[0]] and free[0].partition(".")[0] not in ports and _is_nested(value)
        arguments.append((name := free[0].partition(".")[0] if is_nested else free[0], value))
        free = [other for other in free if other not in (_parts(name, free) if is_nested else [name])]
    inputs: dict[str, Any] = {}
    for name, value in (pair for argument in (*arguments, *named.items()) for pair in _spread(names, *argument)):
        if name in inputs:
            raise invalid_input(f"Input {name!r} is given twice.")
        inputs[name] = value
    return inputs


def _is_nested(value: Any) -> bool:
    """Whether it is a container of inputs, and not a tensor written as nested lists."""
    if isinstance(value, list) and value:
        return is_tensor(value[0]) or _is_nested(value[0])
    return isinstance(value, Mapping | tuple)


def _spread(names: Sequence[str], name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Flattens a dict or tuple argument into the inputs that it became."""
    keys = list(dict.fromkeys(part[len(f"{name}.") :].partition(".")[0] for part in _parts(name, names)))
    if name in names or not keys or not isinstance(value, Mapping | list | tuple):
        yield from [] if value is None else [(name, value)]
        return
    labels = [*keys, *range(len(keys), len(value))]
    for key, item in value.items() if isinstance(value, Mapping) else zip(labels, value, strict=False):
        yield from _spread(names, f"{name}.{key}", item)


def _fitted(value: Any, port: Port | None) -> Array | None:
    """The value in the input's dtype, or None if that would change it by more than a float's rounding."""
    if port is None or not _is_binary(port):
        return None
    try:
        array, dtype = to_array(value), numpy_dtype(port["dtype"])
    except ValueError:
        return None
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "iuf" and array.dtype.name != "bfloat16":
        return None
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if "float" in port["dtype"]:
            return cast if np.array_equal(np.isfinite(cast), np.isfinite(array)) else None
    return cast if dtype.kind != "b" and np.array_equal(cast, array) else None


def _binary_request(target: Target, arrays: Mapping[str, Array], fields: Mapping[str, Any]) -> dict[str, Any]:
    request: dict[str, Any] = {"parameters": {"binary_data_output": True}}
    request["inputs"] = [
        {
            "name": name,
            "datatype": _DATATYPES[array.dtype.name],
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in arrays.items()
    ]
    if "outputs" in fields:
        request["outputs"] = [{"name": name} for name in fields["outputs"]]
    if "timeout" in fields:
        request["parameters"]["timeout"] = math.ceil(fields["timeout"] * 1e6)
    request["parameters"] |= {f"sequence_{name}": value for name, value in fields.get("sequence", {}).items()}
    head = json.dumps(request, separators=(",", ":")).encode()
    return {
        "path": f"{target.v2_path}/infer",
        "content": b"".join([head, *(array.ravel().view(np.uint8).data for array in arrays.values())]),
        "headers": {_JSON_LENGTH: str(len(head))},
    }


def _from_json(value: Any, port: Port | None) -> Any:
    if isinstance(value, list):
        return [_from_json(item, port) for item in value]
    if not isinstance(value, dict):
        return value
    if port and "key" in port:
        key_type, is_float = str if port["key"] == "string" else int, "float" in port["dtype"]
        return {
            key_type(key): _from_json(item, None) if isinstance(item, dict) or not is_float else float(item)
            for key, item in value.items()
        }
    # NumPy reads "NaN" and "Infinity" only into its own float types.
    data = np.array(value["data"], np.float64) if "float" in value["dtype"] else value["data"]
    return np.array(data, numpy_dtype(value["dtype"])).reshape(value["shape"])
