"""Finds a caller's input values in a model that was converted with them as its example, and removes them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np
import orjson

from engine.store.checksums import write_checksums
from engine.store.folder import DESCRIPTION_FILE, ModelFolder
from engine.store.reader import StoredModel
from engine.tensors.dtypes import name_of
from engine.tensors.ports import Datum

_FIXED_LENGTH = re.compile(r"is fixed at \d+ items, and anything else is refused\.$")
_OPERATOR = re.compile(r"\b(?:aten|prim|quantized|torchvision)::\w+")
_PLACEHOLDERS = {"string": b'""', "bool": b"true"}


def fixed_arguments(model: StoredModel, values: Mapping[str, Datum]) -> list[str]:
    """The names of the inputs whose values became constants in the model's graph."""
    description = model.description(graph=False)
    if description["source"]["format"] == "onnx":
        return []
    fixed = [each["detail"] for each in model.warnings if each["code"] == "argument_fixed"]
    equations = [text for text in description.get("constraints", ()) if "==" in text]
    return [
        name
        for name, value in values.items()
        if any(text.startswith(f"Argument {name!r} ") and not _FIXED_LENGTH.search(text) for text in fixed)
        or (_is_scalar(value) and any(re.search(rf"\b{re.escape(name)}\b", text) for text in equations))
    ]


def depends_on_values(model: StoredModel, values: Mapping[str, Datum]) -> bool:
    """Whether the model could silently answer other values differently than a model converted with those values.

    A lower precision is calibrated on the example. Under PyTorch, the keys of the example's result name the outputs.
    """
    description = model.description(graph=False)
    if description.get("precision") in ("float16", "bfloat16", "int8"):
        return True
    paths = description.get("call", {}).get("outputs", {}).values()
    has_keys = any(isinstance(step, str) for path in paths for step in path)
    return has_keys and (
        model.servable.unbounded or any(_is_scalar(each) or _is_text(each) for each in values.values())
    )


def is_narrowed_by_a_branch(model: StoredModel, values: Mapping[str, Datum], wide: Sequence[str]) -> bool:
    """Whether an input of a `wide` dtype was narrowed to float32, which the model's other branches may not need."""
    if not model.servable.unbounded or model.description(graph=False)["source"]["format"] != "torchscript":
        return False
    arrays = (each for value in values.values() for each in (value if isinstance(value, list) else [value]))
    return not {*wide} <= {each.dtype.name for each in arrays if isinstance(each, np.ndarray)}


def _is_scalar(value: Datum) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 0


def _is_text(value: Datum) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def redact_warnings(staged: ModelFolder, fixed: list[str]) -> None:
    """A `not_converted` warning may quote the example, so only the names of operators are kept from it."""
    path = staged.build(1) / DESCRIPTION_FILE
    description = orjson.loads(path.read_bytes())
    for warning in (each for each in description["warnings"] if each["code"] == "not_converted"):
        operators = ", ".join(dict.fromkeys(_OPERATOR.findall(warning["detail"])))
        where = f" The conversion failed at {operators}." if operators else ""
        warning["detail"] = f"PyTorch runs this model.{where} Send the file to /convert for the whole reason."
    if fixed:
        detail = (
            f"PyTorch runs this model, since its ONNX graph would hold the value of {fixed[0]!r}. "
            "To store such a graph, send a 'name' or use /convert."
        )
        description["warnings"].append({"code": "not_converted", "detail": detail})
    path.write_bytes(orjson.dumps(description))
    write_checksums(staged.build(1))  # they cover the description, and hold a copy of its warnings


def replace_example(staged: ModelFolder, values: Mapping[str, Datum]) -> None:
    """Replaces the values with ones of the same dtypes and shapes, since rebuilds and gradients need an example."""
    entries = (b"%b:%b" % (orjson.dumps(name), _placeholder(value)) for name, value in values.items())
    staged.example(0).write_bytes(b"{%b}" % b",".join(entries))


def _placeholder(value: Datum) -> bytes:
    if isinstance(value, list):
        return b"[%b]" % b",".join(map(_placeholder, value))
    if not isinstance(value, np.ndarray):
        return b"{}"
    dtype = name_of(value.dtype)
    data = ((_PLACEHOLDERS.get(dtype, b"1") + b",") * value.size)[:-1]
    return b'{"dtype":"%b","shape":%b,"data":[%b]}' % (dtype.encode(), orjson.dumps(value.shape), data)
