"""Splits a graph into the layers that OpenVINO may run, and the parts between them that stay on ONNX Runtime.

OpenVINO drops checks, narrows int64 and float64, and gives zeros for an index out of range. So it gets only products
and convolutions, the float32 operators that follow them, and the arithmetic on sizes that those need. Parts are
numbered by stage: even stages run on ONNX Runtime, and odd ones on OpenVINO.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import onnx_ir as ir

from engine.backends.failures import is_check
from engine.backends.openvino.layers import MAX_MAGNITUDE
from engine.backends.openvino.parts import Part, PartitionedModel
from engine.graph.builder import Builder
from engine.passes.corrections.nan import without_nan_term
from engine.passes.corrections.sums import block_averaged
from engine.passes.corrections.tails import sigmoid_argument
from engine.passes.nodes import RESHAPES, constant_array, defining_op, operator_name, subgraphs
from engine.passes.optimiser_guards.patterns import scalar
from engine.passes.rewriter import bypass, infer_shapes, remove_unused, replace_nodes
from engine.precision.float16 import PRODUCTS, WEIGHTED

_FLOAT, _BOOL = ir.DataType.FLOAT, ir.DataType.BOOL
_SIZE_DTYPES = (ir.DataType.INT64, ir.DataType.INT32, _BOOL)
_OPERATORS = PRODUCTS | RESHAPES | frozenset((
    "Abs", "Add", "And", "AveragePool", "BatchNormalization", "Cast", "Clip", "Concat", "Constant", "ConstantOfShape",
    "DepthToSpace", "Div", "Elu", "Equal", "Erf", "Gather", "Gelu", "GlobalAveragePool", "GlobalMaxPool",
    "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "InstanceNormalization", "IsNaN", "LayerNormalization",
    "LeakyRelu", "Less", "LessOrEqual", "Max", "MaxPool", "Min", "Mod", "Mul", "Neg", "Not", "Or", "PRelu", "Pad",
    "Pow", "Reciprocal", "ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum",
    "Relu", "Resize", "Shape", "Sigmoid", "Size", "Slice", "Softmax", "Softplus", "SpaceToDepth", "Split", "Sqrt",
    "Squeeze", "Sub", "Tanh", "Where",
))  # fmt: skip
_CARRY_A_MASK = RESHAPES | {"Add", "Cast", "Slice", "Where"}
_MAX_DEPTH = 8
_MAX_STAGES = 64


class NotPartitionedError(Exception):
    """The message says why, as a clause."""


def partition(model: ir.Model) -> PartitionedModel:
    """Changes `model`, whose constants must be initializers."""
    replace_nodes(model, _plain_average)
    replace_nodes(model, _plain_sigmoid)
    infer_shapes(model)
    for node in list(model.graph):
        if not node.domain and (source := without_nan_term(node)):  # a NaN never reaches OpenVINO
            bypass(node, source)
    remove_unused(model)
    replace_nodes(model, partial(_additive_mask, _Stages(model.graph).of))
    infer_shapes(model)
    stages = _Stages(model.graph)
    last = max(stages.of.values(), default=0)
    if not last:
        raise NotPartitionedError("it has no float32 convolution or linear layer outside a loop or a branch")
    if last > _MAX_STAGES:
        raise NotPartitionedError(f"operators such as {stages.first_unsupported} cut it into too many parts")
    wanted = [*model.graph.outputs, *stages.checks]
    parts: list[Part] = []
    for stage in range(last, -1, -1):
        if outputs := [value for value in dict.fromkeys(wanted) if stages.produces(stage, value)]:
            inputs = stages.inputs(stage, outputs)
            parts.insert(0, _part(model, inputs, outputs, on_openvino=bool(stage % 2)))
            wanted += inputs
    return PartitionedModel(parts, [str(value.name) for value in model.graph.outputs])


def _plain_average(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """Undoes the correction that sums in float64, which would cut every image model in two."""
    image = block_averaged(node.outputs[0])
    return [build.GlobalAveragePool(image)] if image and node.outputs[0].dtype == _FLOAT else []


def _plain_sigmoid(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """Undoes the correction of ONNX Runtime's sigmoid, which would cut a model at every gate. OpenVINO needs none."""
    x = sigmoid_argument(node.inputs[-1]) if operator_name(node) in ("Reciprocal", "Div") else None
    if x is None or node.outputs[0].dtype != _FLOAT:
        return []
    return [build.Sigmoid(x) if node.op_type == "Reciprocal" else build.Mul(node.inputs[0], build.Sigmoid(x))]


def _additive_mask(stages: Mapping[ir.Value, int], build: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """Turns `Where(hidden, -inf, scores)` into a sum, so that the worker can see a row that is hidden whole."""
    if not _fills_with_infinity(node) or node.outputs[0] not in stages:
        return []
    condition, *branches = node.inputs
    scores = [value for value in branches if value is not None and stages[value] % 2]
    if len(scores) != 1 or not _is_mask(node.outputs[0], _MAX_DEPTH):
        return []
    zero = build.constant(0.0, _FLOAT)
    return [build.Add(scores[0], build.Where(condition, *(zero if each in scores else each for each in branches)))]


def _fills_with_infinity(node: ir.Node) -> bool:
    is_where = node.op_identifier() == ("", "Where", "") and node.outputs[0].dtype == _FLOAT
    return is_where and any((scalar(value) or 0) < -MAX_MAGNITUDE for value in node.inputs[1:])


class _Stages:
    """Puts each value in the earliest stage that can compute it."""

    def __init__(self, graph: ir.Graph) -> None:
        self.of = dict.fromkeys((*graph.inputs, *graph.initializers.values()), 0)
        self.checks: list[ir.Value] = []
        self.first_unsupported = ""
        self._constants: set[ir.Value] = set(graph.initializers.values())
        self._sizes: set[ir.Value] = set()
        """The integers and flags that are computed from shapes and constants alone."""
        self._data: set[ir.Value] = set(graph.inputs)
        """What depends on the values of the inputs."""
        for node in list(graph):
            if (source := _gated(node)) and source.dtype == _FLOAT and self.of[source]:
                bypass(node, source)  # its checks run anyway, as outputs of their own parts
            if node.graph:
                self._add(node)

    def _add(self, node: ir.Node) -> None:
        operands = list(_operands(node))
        stage = max((self.of[value] for value in operands), default=0)
        is_known = self._is_known(node)
        if is_known and all(value in self._constants for value in operands):
            self._constants.update(node.outputs)
        elif is_known and self._computes_sizes(node, operands):
            self._sizes.update(node.outputs)
        elif not (is_known and self._computes_floats(node, operands)) or self._may_make_nan(node):
            if stage % 2:
                self.first_unsupported = self.first_unsupported or operator_name(node)
            stage += stage % 2
        elif node.op_type in PRODUCTS and self._constants.intersection(operands[:2]):
            stage |= 1
        self.of |= dict.fromkeys(node.outputs, stage)
        if node.op_type not in ("Shape", "Size") and self._data.intersection(operands):
            self._data.update(node.outputs)
        if is_check(node.name or ""):
            self.checks += node.outputs

    def _is_known(self, node: ir.Node) -> bool:
        """Whether OpenVINO computes this operator as ONNX does, at every size."""
        if node.domain or node.op_type not in _OPERATORS or is_check(node.name or ""):
            return False
        shape = node.inputs[0].shape if node.inputs and node.inputs[0] else None
        if node.op_type == "Gather":
            if (indices := constant_array(node.inputs[1])) is None:
                return False
            is_fixed = shape is not None and isinstance(shape[node.attributes.get_int("axis", 0)], int)
            return is_fixed or node.inputs[0] in self._sizes or set(indices.flat) <= {0, -1}
        if node.attributes.get_int("ceil_mode"):  # runtimes differ on the last window, at some sizes
            return shape is not None and all(isinstance(size, int) for size in shape[2:])
        return True

    def _computes_sizes(self, node: ir.Node, operands: Sequence[ir.Value]) -> bool:
        reads_sizes = node.op_type in ("Shape", "Size") or all(map(self._is_size_or_constant, operands))
        return reads_sizes and all(value.dtype in _SIZE_DTYPES for value in node.outputs)

    def _computes_floats(self, node: ir.Node, operands: Sequence[ir.Value]) -> bool:
        data = [value for value in operands if value.dtype not in _SIZE_DTYPES or not self._is_size_or_constant(value)]
        values = (*data, *node.outputs)
        return all(isinstance(value.type, ir.TensorType) and value.dtype in (_FLOAT, _BOOL) for value in values)

    def _may_make_nan(self, node: ir.Node) -> bool:
        """OpenVINO's activations would drop that NaN. Between two parts, the worker sees it."""
        match node.op_type:
            case "Div" | "Reciprocal":
                return not self._is_positive(node.inputs[-1])
            case "Sqrt":
                return not self._is_positive(node.inputs[0], or_zero=True)
            case "Pow":
                return scalar(node.inputs[1]) not in (1, 2, 3) and not self._is_positive(node.inputs[0])
        return _fills_with_infinity(node) and node.inputs[0] in self._data  # a softmax of nothing but -inf

    def _is_positive(self, value: ir.Value | None, *, or_zero: bool = False, depth: int = _MAX_DEPTH) -> bool:
        """It recognises the divisors of norms and of attention."""
        if (array := constant_array(value)) is not None:
            return bool((array >= 0 if or_zero else array > 0).all())
        op_type, inputs = defining_op(value) if depth else ("", ())
        holds = partial(self._is_positive, or_zero=or_zero, depth=depth - 1)
        if op_type in RESHAPES or op_type in ("Sqrt", "ReduceMean", "ReduceSum", "Cast"):
            return holds(inputs[0]) or (op_type == "Cast" and inputs[0] in self._sizes and inputs[0].dtype != _BOOL)
        if op_type == "Add":
            return any(map(holds, inputs)) and all(holds(each, or_zero=True) for each in inputs)
        if op_type in ("Mul", "Div", "Reciprocal"):
            return all(map(holds, inputs)) or (or_zero and op_type == "Mul" and inputs[0] is inputs[1])
        return or_zero and (op_type in ("Abs", "Relu", "ReduceL2") or (op_type == "Pow" and scalar(inputs[1]) == 2))

    def _is_size_or_constant(self, value: ir.Value) -> bool:
        return value in self._sizes or value in self._constants

    def produces(self, stage: int, value: ir.Value) -> bool:
        return self.of[value] == stage and not value.is_graph_input()

    def inputs(self, stage: int, outputs: Sequence[ir.Value]) -> list[ir.Value]:
        """What a stage reads of earlier ones. It computes sizes again, so that OpenVINO sees which are constant."""
        inputs, seen, pending = [], set(outputs), list(outputs)
        while pending:
            value = pending.pop()
            is_measured = defining_op(value)[0] in ("Shape", "Size") and value in self._sizes and not stage % 2
            if not (self.produces(stage, value) or (self._is_size_or_constant(value) and not is_measured)):
                inputs.append(value)
            elif node := value.producer():
                pending += (new := [each for each in dict.fromkeys(_operands(node)) if each not in seen])
                seen.update(new)
        return inputs


def _operands(node: ir.Node) -> Iterator[ir.Value]:
    """Its inputs, and the values of its own graph that its bodies read."""
    inner = (value for body in subgraphs(node) for each in body.all_nodes() for value in each.inputs)
    yield from (value for value in (*node.inputs, *inner) if value is not None and value.graph is node.graph)


def _gated(node: ir.Node) -> ir.Value | None:
    """The value that `node` passes on, if it is the `Expand(x, Shape(x) + 0)` that makes `x` wait for checks."""
    if node.op_identifier() != ("", "Expand", "") or (shape := defining_op(node.inputs[1]))[0] != "Add":
        return None
    measure, zero = shape[1]
    is_own_shape = defining_op(measure) == ("Shape", (node.inputs[0],)) and not measure.producer().attributes
    return node.inputs[0] if is_own_shape and _is_from_checks(zero) else None


def _is_from_checks(zero: ir.Value) -> bool:
    pending = [zero]
    while pending:
        op_type, inputs = defining_op(value := pending.pop())
        if op_type in ("Add", "Gather"):
            pending += inputs[: 2 if op_type == "Add" else 1]
        elif not ((node := value.producer()) and is_check(node.name or "")):
            return False
    return True


def _part(model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], *, on_openvino: bool) -> Part:
    graph = ir.convenience.extract(model.graph, inputs, outputs)
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.shape is not None:  # an upload may give one name to axes that differ
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
    content = ir.to_proto(ir.Model(graph, ir_version=model.ir_version)).SerializeToString()
    masks = [value for value in graph.inputs if value.dtype == _FLOAT and _is_mask(value, _MAX_DEPTH)]
    is_costly = any(node.op_type in WEIGHTED for node in graph.all_nodes())
    return Part(content, on_openvino, _names(inputs), _names(outputs), _names(masks), is_costly)


def _is_mask(value: ir.Value, depth: int) -> bool:
    return all(
        user.op_type in ("Softmax", "Shape")
        or (depth > 0 and user.op_type in _CARRY_A_MASK and _is_mask(user.outputs[0], depth - 1))
        for user in value.consumers()
    )


def _names(values: Sequence[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]
