"""Finds out whether a model ends in its own sigmoid or softmax, so that its scores do not get a second one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from engine.tensors.dtypes import name_of

_KEEP_VALUES = (
    "Identity", "Cast", "Expand", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Gather", "Slice", "Clip",
    "QuantizeLinear", "DequantizeLinear", "aten::to", "aten::view", "aten::reshape", "aten::flatten", "aten::squeeze",
    "aten::unsqueeze", "aten::select", "aten::slice", "aten::clamp", "aten::contiguous", "aten::clone", "aten::detach",
)  # fmt: skip
"""Operators after which probabilities are still probabilities."""
_SQUASH = re.compile(r"(Sigmoid|(Div )?(Softmax|Exp LogSoftmax)|Reciprocal Add Exp Neg|aten::(sigmoid_?|_?softmax)) ")
"""A graph's last operators, from the output back: a sigmoid or softmax, also as its kernel is corrected."""
_LAST_OPERATORS = 4
_Producers = Mapping[str, Mapping[str, Any]]
"""Nodes of a description's graph, by the names of their results."""


def is_squashed(description: Mapping[str, Any], output: str, sample: Any, classes: int) -> bool:
    """`sample` is the output's value in a trial, if there was one. It tells which of a model's branches matter."""
    if isinstance(sample, np.ndarray) and sample.size:
        rows = sample.reshape(-1, classes).astype(np.float64)
        tolerance = 1e-5 if name_of(sample.dtype) in ("float32", "float64") else 1e-2
        if (rows < -tolerance).any() or (rows > 1 + tolerance).any():
            return False
        if classes > 1 and np.allclose(rows.sum(1), 1, 0, tolerance):
            return True
    graph, path = description["graph"], ()
    if "call" in description:  # PyTorch's outputs are parts of the one value that it returns
        output, path = _last_value(graph), description["call"]["outputs"][output]
    return any(map(_SQUASH.match, _last_operators(_producers(graph), output, path)))


def _producers(graph: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    return {name: node for node in graph["nodes"] for name in node["outputs"]}


def _last_value(graph: Mapping[str, Any]) -> str:
    """Stands for the result of a PyTorch graph or block, whose listing does not name it."""
    return str(next((node["outputs"][0] for node in reversed(graph["nodes"]) if node["outputs"]), ""))


def _last_operators(producers: _Producers, value: str, path: Sequence[Any]) -> Iterator[str]:
    """The last few operators that compute the part of `value` at `path`: one chain for each branch that may give it."""
    while node := producers.get(value):
        op, inputs, position = node["op_type"], node["inputs"], node["outputs"].index(value)
        if op in ("If", "prim::If"):
            for body in node["attributes"].values():
                result = body["outputs"][position]["name"] if "outputs" in body else _last_value(body)
                yield from _last_operators({**producers, **_producers(body)}, result, path)
            return
        if op in ("prim::TupleUnpack", "prim::ListUnpack"):
            value, path = inputs[0], (position, *path)
        elif op in ("prim::TupleConstruct", "prim::ListConstruct") and path:
            value, path = dict(enumerate(inputs)).get(path[0], ""), path[1:]
        elif op == "prim::DictConstruct" and path:
            keys = (producers.get(key, {}).get("attributes", {}).get("value") for key in inputs[::2])
            value, path = dict(zip(keys, inputs[1::2], strict=True)).get(path[0], ""), path[1:]
        elif op in _KEEP_VALUES:
            value = inputs[0]
        else:
            break
    chain: list[str] = []
    while (node := producers.get(value)) and len(chain) < _LAST_OPERATORS:
        chain.append(node["op_type"])
        value = next(iter(node["inputs"]), "")
    yield " ".join([*chain, ""])
