"""Groups a graph's nodes into stages that are joined, and stages that run for each request."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import prod

import onnx
from onnx import helper

from engine.backends.onnxruntime.ragged_session import Stage
from engine.optimise.ragged.row_wise import Constants, Shapes, is_linear, is_row_wise
from engine.tensors.dtypes import Array

Nodes = list[onnx.NodeProto]
_MIN_JOINED_WEIGHTS = 1 << 17
"""Joining saves reading the weights for each request. Fewer than this stay in a core's cache anyway."""
_MIN_IR_VERSION = 4
"""From this version, a weight need not be an input."""


def nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, and all the nodes in its bodies."""
    yield node
    for inner in (inner for attribute in node.attribute for inner in attribute.g.node):
        yield from nested(inner)


def _constants(graph: onnx.GraphProto) -> Constants:
    return {tensor.name: tensor for tensor in graph.initializer}


def is_mostly_linear(graph: onnx.GraphProto) -> bool:
    """Whether joined stages would use most of the weights. Embedding tables do not count, since they cost no time."""
    constants = _constants(graph)
    linear = {name for node in graph.node if is_linear(node, constants) for name in node.input}
    used = {name for node in graph.node if not node.op_type.startswith("Gather") for name in _reads(node)}
    joined, total = (sum(prod(constants[name].dims) for name in names & constants.keys()) for names in (linear, used))
    return joined >= max(total / 2, _MIN_JOINED_WEIGHTS)


def cut(model: onnx.ModelProto, runs: Sequence[Mapping[str, Array]]) -> list[Stage] | None:
    """`runs` have every tensor of a few requests. None if something other than a tensor would pass between stages."""
    graph, trial = model.graph, runs[0]
    of_fixed_width = {
        name: array.shape
        for name, array in trial.items()
        if all(name in run and run[name].shape[-1:] == array.shape[-1:] for run in runs)
    }
    constants = _constants(graph)
    variables = {value.name for value in graph.input} | {name for node in graph.node for name in node.output if name}
    variables -= constants.keys()  # old files list their weights as inputs too
    needed = {value.name for value in graph.output}
    if not needed <= variables:
        return None
    stages = []
    for nodes, is_joined in reversed(_groups(graph, of_fixed_width)):
        reads = {name for node in nodes for name in _reads(node)}
        writes = {name for node in nodes for name in node.output if name}
        inputs = sorted((reads & variables) - writes)
        outputs = sorted(writes & needed or writes - reads)  # a stage may hold only a check, whose result is unused
        if not trial.keys() >= {*inputs, *outputs}:
            return None
        part = helper.make_graph(
            nodes,
            "stage",
            [_port(name, trial[name]) for name in inputs],
            [_port(name, trial[name]) for name in outputs],
            [constants[name] for name in sorted(reads & constants.keys())],
        )
        whole = helper.make_model(
            part, ir_version=max(model.ir_version, _MIN_IR_VERSION), opset_imports=model.opset_import
        )
        whole.functions.extend(model.functions)
        rank = trial[inputs[0]].ndim if is_joined else 0
        stages.append(Stage(whole.SerializeToString(), inputs, rank, sorted({*inputs, *outputs} - needed)))
        needed.update(inputs)
    return stages[::-1]


def _port(name: str, array: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)


def _reads(node: onnx.NodeProto) -> set[str]:
    """The names that it and its bodies read, less those that the bodies define."""
    names = set(filter(None, node.input))
    for body in (attribute.g for attribute in node.attribute):
        own = {value.name for value in body.input}.union(_constants(body), *(inner.output for inner in body.node))
        names |= {value.name for value in body.output}.union(*map(_reads, body.node)) - own
    return names


def _groups(graph: onnx.GraphProto, shapes: Shapes) -> list[tuple[Nodes, bool]]:
    """The nodes of each stage, in the order to run them, and whether it is joined.

    Each node gets the lowest level that its inputs allow: an odd one if it is joined, and otherwise an even one. Cheap
    row-wise nodes are joined only after another joined node, where that saves a stage.
    """
    constants = _constants(graph)
    level_of: dict[str, int] = {}
    levels: defaultdict[int, Nodes] = defaultdict(list)
    for node in graph.node:
        level = max((level_of.get(name, 0) for name in _reads(node)), default=0)
        is_joined = is_linear(node, constants) or (level % 2 == 1 and is_row_wise(node, constants, shapes))
        level += level % 2 != is_joined
        level_of |= dict.fromkeys(node.output, level)
        levels[level].append(node)
    return [
        (nodes, level % 2 == 1)
        for level in sorted(levels)
        for nodes in (_connected(levels[level], constants) if level % 2 else [levels[level]])
    ]


def _connected(nodes: Sequence[onnx.NodeProto], constants: Constants) -> list[Nodes]:
    """Groups nodes that share a tensor. Other groups may have other rows, as an encoder's and a decoder's do."""
    groups: list[tuple[set[str], Nodes]] = []
    for node in nodes:
        names = {name for name in (*node.input, *node.output) if name and name not in constants}
        linked = [group for group in groups if group[0] & names]
        groups = [group for group in groups if not group[0] & names]
        earlier = [each for _, members in linked for each in members]
        groups.append((names.union(*(group[0] for group in linked)), [*earlier, node]))
    return [members for _, members in groups]
