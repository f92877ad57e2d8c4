"""Appends ONNX nodes to a graph, infers each output's dtype, and reuses identical nodes and small constants."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from engine.tensors.dtypes import Array

RANDOM_OPS = frozenset(
    ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli", "Multinomial")
)
_SHARED_CONSTANT_SIZE = 64
NodeScope = tuple[list[ir.Node], ChainMap[Hashable, Sequence[ir.Value]]]


@cache
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(op_type, opset)


@cache
def type_variables(op_type: str, opset: int) -> tuple[list[str], list[str], dict[str, ir.DataType]]:
    """The type variable of each input and output, and the dtype of each variable that allows only one."""
    schema = schema_of(op_type, opset)
    inputs, outputs = [p.type_str for p in schema.inputs], [p.type_str for p in schema.outputs]
    allowed = {name: [name] for name in inputs + outputs}
    allowed |= {c.type_param_str: list(c.allowed_type_strs) for c in schema.type_constraints}
    single = {name: types[0] for name, types in allowed.items() if len(types) == 1 and types[0].startswith("tensor(")}
    return inputs, outputs, {name: ir.DataType[text[7:-1].upper()] for name, text in single.items()}


def variable_at(variables: Sequence[str], position: int) -> str:
    return variables[min(position, len(variables) - 1)]  # the last one may be variadic


def dtype_of(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None
    return value.dtype


class Builder:
    """`builder.Add(x, 1)` adds a node. Python numbers and lists become constants of the dtype that the node needs."""

    def __init__(self, graph: ir.Graph, opset: int, prefix: str = "") -> None:
        self.graph = graph
        self.opset = opset
        self.nodes: list[ir.Node] = []
        self.metadata: dict[str, str] = {}
        """Copied onto each new node."""
        self._prefix = prefix
        self._built: ChainMap[Hashable, Sequence[ir.Value]] = ChainMap()
        self._constants: dict[Hashable, ir.Value] = {}
        self._count = 0

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.single, op_type)

    @property
    def has_float_inputs(self) -> bool:
        """Whether a request can contain a NaN. A model that takes only token ids needs no nodes to propagate one."""
        return any(value.dtype and value.dtype.is_floating_point() for value in self.graph.inputs)

    def single(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, attributes)[0]

    def node(
        self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: int = 1
    ) -> Sequence[ir.Value]:
        input_variables, output_variables, fixed = type_variables(op_type, self.opset)
        dtypes = dict(fixed)
        for position, value in enumerate(inputs):
            if isinstance(value, ir.Value) and value.dtype is not None:
                dtypes.setdefault(variable_at(input_variables, position), value.dtype)
        values: list[ir.Value | None] = []
        for position, value in enumerate(inputs):
            if value is not None and not isinstance(value, ir.Value):
                variable = variable_at(input_variables, position)
                value = self.constant(value, dtypes.get(variable))  # noqa: PLW2901
                dtypes.setdefault(variable, dtype_of(value))
            values.append(value)
        while values and values[-1] is None:
            values.pop()

        attributes = {name: value for name, value in attributes.items() if value is not None}
        key = (op_type, outputs, *values, *((name, _key(value)) for name, value in attributes.items()))
        if key in self._built and op_type not in RANDOM_OPS and op_type not in ("Identity", "Optional"):
            return self._built[key]
        name = self.new_name(op_type)
        node = ir.node(op_type, values, attributes, num_outputs=outputs, name=name, metadata_props=dict(self.metadata))
        for position, output in enumerate(node.outputs):
            output.name = f"{name}_out{position or ''}"
            dtype = dtypes.get(variable_at(output_variables, position)) or _declared_dtype(attributes)
            if dtype is not None:
                output.dtype = dtype
        self.nodes.append(node)
        self._built[key] = node.outputs
        return node.outputs

    def typed(self, kind: ir.TypeProtocol, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Adds a node with an explicit result type, as the operators on sequences and optionals need."""
        value = self.single(op_type, *inputs, **attributes)
        value.type = kind
        return value

    def fresh_copy(self, value: ir.Value) -> ir.Value:
        """A distinct value with the same data. Each output of a graph must be a distinct value."""
        assert value.type is not None
        if isinstance(value.type, ir.SequenceType):  # ONNX Runtime's Identity would copy every item's data
            longer = self.typed(value.type, "SequenceInsert", value, self.constant([], value.dtype))
            return self.typed(value.type, "SequenceErase", longer)
        return self.typed(value.type, "Identity", value)

    def new_name(self, stem: str) -> str:
        self._count += 1
        return f"{self._prefix}{stem}_{self._count}"

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.single("Cast", value, to=int(dtype))

    def constant(self, data: Any, dtype: ir.DataType | None = None, name: str | None = None) -> ir.Value:
        array: Array = np.asarray(data)
        if dtype is not None:
            with np.errstate(over="ignore"):
                array = array.astype(dtype.numpy(), copy=False)
        elif not isinstance(data, np.ndarray | np.generic) and array.dtype.kind == "f":
            array = array.astype(np.float32 if array.size else np.int64)
        key = (array.dtype, array.shape, array.tobytes()) if not name and array.size <= _SHARED_CONSTANT_SIZE else None
        if key in self._constants:
            return self._constants[key]
        if not name or name in self.graph.initializers:
            name = self.new_name(name or "const")
        tensor = ir.Tensor(array, name=name)
        value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
        self.graph.register_initializer(value)
        if key:
            self._constants[key] = value
        return value

    def new_scope(self) -> NodeScope:
        return [], self._built.new_child()

    @contextmanager
    def scope(self, resumed: NodeScope | None = None) -> Iterator[list[ir.Node]]:
        """Collects the nodes built in the block. They may use outer values, but are not reused outside it."""
        outer = self.nodes, self._built
        self.nodes, self._built = resumed or self.new_scope()
        try:
            yield self.nodes
        finally:
            self.nodes, self._built = outer

    def subgraph(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
        """The nodes of the open scope as an `If` or `Loop` body."""
        results: list[ir.Value] = []
        own = set(self.nodes)
        for output in outputs:  # each result must be a distinct value that a node of the body produces
            made_here = output.producer() in own and output not in results
            results.append(output if made_here else self.fresh_copy(output))
        return ir.Graph(inputs, results, nodes=self.nodes, name=self.new_name("body"))

    def placeholder(self, dtype: ir.DataType, shape: Sequence[int | None] | None = None) -> ir.Value:
        return ir.Value(
            name=self.new_name("carry"), type=ir.TensorType(dtype), shape=None if shape is None else ir.Shape(shape)
        )


def _key(attribute: Any) -> Hashable:
    if isinstance(attribute, ir.Tensor):
        return attribute.dtype, attribute.tobytes()
    return attribute if isinstance(attribute, ir.Graph) else repr(attribute)


def _declared_dtype(attributes: dict[str, Any]) -> ir.DataType | None:
    if "value" in attributes:
        return ir.DataType(attributes["value"].dtype)
    code = attributes.get("to", attributes.get("dtype"))
    return None if code is None else ir.DataType(code)
