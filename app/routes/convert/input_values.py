"""Where a caller's input values end up in a model that was converted with them, and how they are taken out."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np
import orjson

from engine.store.folder import DESCRIPTION_FILE, ModelFolder
from engine.store.reader import StoredModel
from engine.tensors.dtypes import name_of
from engine.tensors.ports import Datum

_FIXED_LENGTH = re.compile(r"is fixed at \d+ items, and anything else is refused\.$")
_OPERATOR = re.compile(r"\b(?:aten|prim|quantized|torchvision)::\w+")
_PLACEHOLDERS = {"string": b'""', "bool": b"true"}


def fixed_arguments(model: StoredModel, values: Mapping[str, Datum]) -> list[str]:
    """The given inputs whose values are written into its graph."""
    description = model.description()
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


def is_shaped_by_values(model: StoredModel, values: Mapping[str, Datum]) -> bool:
    """Whether other values could get another answer from it than from a conversion of their own, with no error.

    A lower precision is calibrated on the example. Under PyTorch, the keys of the example's result name the outputs.
    """
    description = model.description()
    if description.get("precision") in ("float16", "int8"):
        return True
    paths = description.get("call", {}).get("outputs", {}).values()
    has_keys = any(isinstance(step, str) for path in paths for step in path)
    return has_keys and (model.servable.unbounded or any(map(_is_scalar, values.values())))


def is_narrowed_by_a_branch(model: StoredModel, values: Mapping[str, Datum], wide: Sequence[str]) -> bool:
    """Whether it reads as float32 what was sent as one of `wide`, which another branch might have taken as it is."""
    if not model.servable.unbounded or model.description()["source"]["format"] != "torchscript":
        return False
    arrays = (each for value in values.values() for each in (value if isinstance(value, list) else [value]))
    return not {*wide} <= {each.dtype.name for each in arrays if isinstance(each, np.ndarray)}


def _is_scalar(value: Datum) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 0


def reword_cause(staged: ModelFolder, fixed: list[str]) -> None:
    """The reason why a model did not convert may quote its example, so only the operators in it are kept."""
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


def replace_example(staged: ModelFolder, values: Mapping[str, Datum]) -> None:
    """Leaves ones of the same dtypes and shapes, for rebuilds and gradients."""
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
