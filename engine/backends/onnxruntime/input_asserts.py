"""Splits a graph into a guard, which checks the inputs on the CPU, and the rest, which a CUDA graph can capture.

A check on values, such as an embedding's indices, makes the host wait for the GPU, which a CUDA graph cannot do.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from engine.backends.failures import is_check
from engine.tensors.protobuf import field, fields, parts

# Field numbers and constants of onnx.proto.
_GRAPH, _NODE, _INITIALIZER, _INPUT, _OUTPUT = 7, 1, 5, 11, 12
_NODE_INPUT, _NODE_OUTPUT, _NODE_NAME, _NODE_OP, _ATTRIBUTE, _ATTRIBUTE_GRAPH = 1, 2, 3, 4, 5, 6
_NAME, _TENSOR_DIMS, _TENSOR_TYPE, _TENSOR_NAME, _TENSOR_DATA, _TENSOR_EXTERNAL = 1, 1, 2, 8, 9, 13
_TO_AXES = (2, 1, 2, 1)  # ValueInfoProto.type.tensor_type.shape.dim
_TENSOR_LOCATION, _EXTERNAL, _AXIS_NAME, _INT64, _FLOAT16 = 14, 1, 2, 7, 10
_MAX_CONSTANT_BYTES = 1 << 16
_NOT_IN_A_GUARD = tuple(b"MatMul Gemm Conv Einsum LSTM GRU RNN Random Bernoulli Multinomial".split())
"""Prefixes of the operators that are costly or random."""


class _Node(NamedTuple):
    message: memoryview
    inputs: list[bytes]
    outputs: list[bytes]


def _texts(message: memoryview, *path: int) -> list[bytes]:
    return [bytes(part) for part in parts(message, *path) if part]


def _text(message: memoryview, number: int) -> bytes:
    return b"".join(_texts(message, number))


def without_weights(model: memoryview) -> bytes:
    """The model with each large initializer marked as external data. `GuardedGraph` can put them back."""
    external = field(_TENSOR_LOCATION, _EXTERNAL) + field(_TENSOR_EXTERNAL, field(1, b"location") + field(2, b"plain"))

    def stub(tensor: Any) -> bytes:
        kept = (_TENSOR_DIMS, _TENSOR_TYPE, _TENSOR_NAME)
        return _joined((n, x) for n, x in fields(tensor) if n in kept) + external

    graph = (
        (n, stub(x) if n == _INITIALIZER and isinstance(x, memoryview) and len(x) > _MAX_CONSTANT_BYTES else x)
        for part in parts(model, _GRAPH)
        for n, x in fields(part)
    )
    return _with_graph(model, _joined(graph))


def _joined(entries: Iterable[tuple[int, int | bytes | memoryview]]) -> bytes:
    return b"".join(field(number, x if isinstance(x, int) else bytes(x)) for number, x in entries)


def _with_graph(model: memoryview, graph: bytes) -> bytes:
    return _joined((n, x) for n, x in fields(model) if n != _GRAPH) + field(_GRAPH, graph)


def _initializers(model: memoryview) -> dict[bytes, memoryview]:
    return {_text(tensor, _TENSOR_NAME): tensor for tensor in parts(model, _GRAPH, _INITIALIZER)}


class GuardedGraph:
    """It parses the model in place, so that a mapped file costs no memory until a part is asked for.

    If the model was made by `without_weights`, `plain` is the one that has them.
    """

    def __init__(self, model: memoryview, plain: memoryview | None = None) -> None:
        self._model = model
        self._nodes = [
            _Node(node, _texts(node, _NODE_INPUT), _texts(node, _NODE_OUTPUT)) for node in parts(model, _GRAPH, _NODE)
        ]
        self._constants = _initializers(model)
        for name, tensor in _initializers(plain).items() if plain else ():
            if name in self._constants and parts(self._constants[name], _TENSOR_EXTERNAL):
                self._constants[name] = tensor
        self.has_bodies = any(parts(node.message, _ATTRIBUTE, _ATTRIBUTE_GRAPH) for node in self._nodes)
        self.has_float16 = any((_TENSOR_TYPE, _FLOAT16) in fields(tensor) for tensor in self._constants.values())
        costly = {
            name
            for name, tensor in self._constants.items()
            if len(tensor) > _MAX_CONSTANT_BYTES or parts(tensor, _TENSOR_EXTERNAL)
        }
        self._checks = []
        for node in self._nodes:
            if costly.intersection(node.inputs) or _text(node.message, _NODE_OP).startswith(_NOT_IN_A_GUARD):
                costly.update(node.outputs)
            elif is_check(_text(node.message, _NODE_NAME).decode(errors="replace")):
                self._checks += node.outputs

    def axes(self, name: str) -> list[str]:
        """The name of each of an input's axes, which is empty where it has none."""
        ports = (port for port in parts(self._model, _GRAPH, _INPUT) if _text(port, _NAME) == name.encode())
        return [_text(axis, _AXIS_NAME).decode() for port in ports for axis in parts(port, *_TO_AXES)]

    def whole(self) -> bytes:
        rest = ((n, x) for graph in parts(self._model, _GRAPH) for n, x in fields(graph) if n != _INITIALIZER)
        return _with_graph(self._model, _joined([*rest, *((_INITIALIZER, x) for x in self._constants.values())]))

    def guard(self) -> bytes | None:
        """A model with the same inputs, which refuses what the checks would. None if there are none."""
        outputs = [field(_OUTPUT, field(_NAME, name)) for name in self._checks]
        return self._part(self._checks, (), outputs) if outputs else None

    def unguarded(self) -> bytes:
        """The model for inputs that the guard has let through. Each check becomes the zero that it would give."""
        zero = field(_TENSOR_DIMS, 1) + field(_TENSOR_TYPE, _INT64) + field(_TENSOR_DATA, bytes(8))
        added = [field(_INITIALIZER, zero + field(_TENSOR_NAME, name)) for name in self._checks]
        added += [field(_OUTPUT, bytes(output)) for output in parts(self._model, _GRAPH, _OUTPUT)]
        return self._part(_texts(self._model, _GRAPH, _OUTPUT, _NAME), self._checks, added)

    def _part(self, results: Iterable[bytes], given: Collection[bytes], added: list[bytes]) -> bytes:
        needed, kept = set(results), []
        for node in reversed(self._nodes):
            if any(name in needed and name not in given for name in node.outputs):
                needed.update(node.inputs)
                kept.append(field(_NODE, bytes(node.message)))
        needed.update(_texts(self._model, _GRAPH, _INPUT, _NAME))
        graph = [
            *reversed(kept),
            *(field(_INITIALIZER, bytes(tensor)) for name, tensor in self._constants.items() if name in needed),
            *(field(_INPUT, bytes(port)) for port in parts(self._model, _GRAPH, _INPUT)),
            *added,
        ]
        return _with_graph(self._model, b"".join(graph))
