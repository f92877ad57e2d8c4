"""Finds the layers that can run in int8, and groups them into regions that pass uint8 tensors from layer to layer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from engine.passes.corrections.nan import without_nan_term
from engine.passes.nodes import constant_array, inputs_of, operator_name, subgraphs
from engine.precision.editing import float_constant

MOVING = ("MaxPool", "Pad")
"""These work on the levels themselves, so their result has their input's scale."""
_OPERANDS = {"Add": 2, "Mul": 2, "Concat": None, "Sigmoid": 1, "LeakyRelu": 1, "MaxPool": 1, "Pad": 1}
"""The other operators that ONNX Runtime has uint8 kernels for, and how many of their inputs are data."""
_MAX_TERMS = 1 << 15
"""A longer sum of products could overflow int32."""
_MIN_GROUP_WIDTH = 32
"""Narrower groups are slower in int8, which makes a matrix product for each. Depthwise layers have their own kernel."""
_Item = TypeVar("_Item", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Layer:
    nodes: Sequence[ir.Node]
    """The operator, and then the nodes that quantisation makes needless: an activation, or max pooling's NaN term."""
    inputs: Sequence[ir.Value]
    rank: int
    ceiling: float | None = None
    """If an activation clamps the result at 0, its upper limit."""

    @property
    def op_type(self) -> str:
        return self.nodes[0].op_type

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def terms(self) -> int:
        """How many products a convolution adds up for each result."""
        weight = float_constant(self.nodes[0].inputs[1])
        assert weight is not None
        return int(weight[0].size)

    @property
    def name(self) -> str:
        """It identifies the layer in every copy of the model."""
        return str(self.nodes[0].outputs[0].name)


@dataclass(frozen=True)
class Region:
    layers: Sequence[Layer]

    @cached_property
    def entries(self) -> list[ir.Value]:
        """The float tensors that are quantised."""
        inner = {layer.output for layer in self.layers}
        return list(dict.fromkeys(x for layer in self.layers for x in layer.inputs if x not in inner))

    @cached_property
    def exits(self) -> list[ir.Value]:
        """The results that are needed in float."""
        own = {node for layer in self.layers for node in layer.nodes}
        return [
            y
            for y in (layer.output for layer in self.layers)
            if y.is_graph_output() or any(user not in own and not reads_shape(user) for user in y.consumers())
        ]


def reads_shape(node: ir.Node) -> bool:
    return operator_name(node) == "Shape"


def find_layers(graph: ir.Graph, in_float: Collection[str] = ()) -> list[Layer]:
    """The convolutions, except those named in `in_float`, and the layers between them."""
    convolutions = {node: layer for node in graph if (layer := _convolution(node)) and layer.name not in in_float}
    ranks = {x: layer.rank for layer in convolutions.values() for x in (*layer.inputs, layer.output)}
    layers: dict[ir.Value, Layer] = {}
    for node in graph:
        if layer := convolutions.get(node) or _between(node, ranks, layers):
            layers[layer.output], ranks[layer.output] = layer, layer.rank
    kept, needed = [], set[ir.Value]()
    for layer in reversed(layers.values()):  # after the last convolution, more rounding would gain nothing
        if layer.op_type in ("Conv", "MaxPool") or layer.output in needed:
            kept.append(layer)
            needed.update(layer.inputs)
    return kept[::-1]


def find_regions(graph: ir.Graph, layers: Sequence[Layer]) -> list[Region]:
    """Joins the layers that share a tensor and follow as many float stretches, so no region needs its own exit."""
    by_output, by_node = {layer.output: layer for layer in layers}, {layer.nodes[0]: layer for layer in layers}
    absorbed = {node for layer in layers for node in layer.nodes[1:]}
    depths: dict[ir.Value | None, int] = defaultdict(int)
    for node in (node for node in graph if node not in absorbed):
        layer = by_node.get(node)
        in_uint8 = layer.inputs if layer else node.inputs if reads_shape(node) else ()
        depth = max((depths[x] + (x in by_output and x not in in_uint8) for x in _reads(node)), default=0)
        depths.update(dict.fromkeys([layer.output] if layer else node.outputs, depth))
    groups = connected([(depths[layer.output], x) for x in (layer.output, *layer.inputs)] for layer in layers)
    members = defaultdict(list)
    for layer in layers:
        members[groups[depths[layer.output], layer.output]].append(layer)
    return [Region(each) for each in members.values()]


def connected(links: Iterable[Sequence[_Item]]) -> dict[_Item, int]:
    """Numbers the connected components. Each of `links` has items that belong together."""
    groups: dict[_Item, int] = {}
    for number, link in enumerate(links):
        joined = {groups[item] for item in link if item in groups}
        groups |= dict.fromkeys([*link, *(item for item, group in groups.items() if group in joined)], number)
    return groups


def _reads(node: ir.Node) -> Iterator[ir.Value | None]:
    yield from node.inputs
    for body in subgraphs(node):
        yield from (x for inner in body.all_nodes() for x in inner.inputs)


def _convolution(node: ir.Node) -> Layer | None:
    if operator_name(node) != "Conv":
        return None
    x, *parameters = (each for each in node.inputs if each is not None)
    arrays = [array for each in parameters if (array := float_constant(each)) is not None and np.isfinite(array).all()]
    if len(arrays) < len(parameters) or x.const_value is not None or arrays[0][0].size > _MAX_TERMS:
        return None
    groups, (filters, channels) = node.attributes.get_int("group", 1), arrays[0].shape[:2]
    is_depthwise = (filters, channels) == (groups, 1)
    if groups > 1 and not is_depthwise and filters < _MIN_GROUP_WIDTH * groups:
        return None
    return _with_activation(node, [x], arrays[0].ndim)


def _between(node: ir.Node, ranks: dict[ir.Value, int], made: Collection[ir.Value]) -> Layer | None:
    """A layer that reads another's result, and only tensors that are quantised anyway."""
    if operator_name(node) not in _OPERANDS or len(node.outputs) > 1:
        return None
    inputs = [x for x in node.inputs[: _OPERANDS[node.op_type]] if x is not None]
    rank, *others = {ranks.get(x) for x in inputs}
    if rank is None or others or not any(x in made for x in inputs):
        return None
    if len({x.shape[0] == 1 for x in inputs if x.shape}) > 1:  # the guard would give an exit of one row more rows
        return None
    match node.op_type:
        case "Concat" if node.attributes.get_int("axis", 0) % rank != 1:
            return None
        case "Pad":
            is_zero = (fill := inputs_of(node, 3)[2]) is None or constant_array(fill) == 0
            is_constant = node.attributes.get_string("mode", "constant") == "constant"
            return Layer([node], inputs, rank) if is_zero and is_constant else None
        case "MaxPool":
            return Layer([node, *_nan_term(node)], inputs, rank)
    return _with_activation(node, inputs, rank) if node.op_type == "Add" else Layer([node], inputs, rank)


def _only_user(node: ir.Node) -> ir.Node | None:
    users = node.outputs[0].consumers()
    is_alone = len(users) == 1 and users[0].graph is node.graph and not node.outputs[0].is_graph_output()
    return users[0] if is_alone and not users[0].domain else None


def _with_activation(node: ir.Node, inputs: Sequence[ir.Value], rank: int) -> Layer:
    if (user := _only_user(node)) and user.op_type == "Relu":
        return Layer([node, user], inputs, rank, math.inf)
    if user and user.op_type == "Clip":
        low, high = map(constant_array, inputs_of(user, 3)[1:])
        if low == 0 and high is not None and high > 0:
            return Layer([node, user], inputs, rank, high.item())
    return Layer([node], inputs, rank)


def _nan_term(pool: ir.Node) -> list[ir.Node]:
    """The nodes with which the correction of max pooling carries a NaN through it. Levels are never NaN."""
    if not (add := _only_user(pool)) or without_nan_term(add) is not pool.outputs[0]:
        return []
    term = inputs_of(add, 2)[1].producer()
    average = term.inputs[0].producer()
    is_own = average.inputs[0] is pool.inputs[0] and _only_user(average) and _only_user(term)
    return [average, term, add] if is_own else []
