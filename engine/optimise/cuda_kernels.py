"""Finds the nodes that ONNX Runtime has no CUDA kernel for. A GPU worker runs those on the CPU.

ONNX Runtime lists its CUDA kernels only if it can open a GPU, so cuda_kernels.txt has the list of the locked version.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from engine.graph.builder import schema_of, type_variables, variable_at
from engine.passes.legalise.kernels import is_implemented

TABLE = Path(__file__).with_suffix(".txt")
"""`python -m benchmarks.gpu.kernels` writes it."""
_ONNX_NAMES = {"float32": "float", "float64": "double"}


class _Kernel(NamedTuple):
    versions: range
    dtypes: dict[str, list[str]]


@cache
def _kernels() -> dict[str, list[_Kernel]]:
    found = defaultdict(list)
    for line in TABLE.read_text().splitlines()[1:]:
        op, first, last, *constraints = line.split()
        dtypes = {name: listed.split(",") for name, _, listed in (each.partition("=") for each in constraints)}
        found[op].append(_Kernel(range(int(first), int(last) + 1), dtypes))
    return dict(found)


def cuda_support(description: Mapping[str, Any]) -> dict[str, Any]:
    """The report on CUDA support, computed from a model's description."""
    graph = {**description["graph"], "inputs": description["inputs"]}
    reasons = Counter(_cpu_nodes(graph, graph["opset"] or 0, {}))
    return {
        "opset_supported": not any(reason.startswith("no CUDA kernel at opset") for _, reason in reasons),
        "cpu_nodes": [{"op_type": op, "count": count, "reason": why} for (op, why), count in reasons.most_common()],
    }


def _cpu_nodes(graph: Mapping[str, Any], opset: int, outer: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    values = (value for key in ("inputs", "initializers", "values") for value in graph.get(key, ()))
    dtypes = {**outer, **{value["name"]: value["dtype"] for value in values if "kind" not in value}}
    for node in graph["nodes"]:
        if reason := _reason(node, opset, dtypes):
            yield node["op_type"], reason
        for attribute in node["attributes"].values():
            if isinstance(attribute, dict) and "nodes" in attribute:
                yield from _cpu_nodes(attribute, opset, dtypes)


def _reason(node: Mapping[str, Any], opset: int, dtypes: Mapping[str, str]) -> str | None:
    op = node["op_type"]
    if node["domain"]:
        return None if f"{node['domain']}::{op}" in _kernels() else "no CUDA kernel"
    # An operator with no CPU kernel either is replaced by its function body.
    if op == "Constant" or not onnx.defs.has(op, opset) or not is_implemented(op, opset):
        return None
    if op not in _kernels():
        return "no CUDA kernel"
    kernels = [kernel for kernel in _kernels()[op] if schema_of(op, opset).since_version in kernel.versions]
    if not kernels:
        return f"no CUDA kernel at opset {opset}"
    variables = type_variables(op, opset)[0]
    bound = {variable_at(variables, at): dtypes[name] for at, name in enumerate(node["inputs"]) if name in dtypes}
    for kernel in kernels:
        if all(
            _ONNX_NAMES.get(bound[name], bound[name]) in kernel.dtypes[name] for name in bound.keys() & kernel.dtypes
        ):
            return None
    return f"no CUDA kernel for {' with '.join(dict.fromkeys(bound.values()))}"
