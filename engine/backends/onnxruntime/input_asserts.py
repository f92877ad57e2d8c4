"""Splits a graph into a guard, which checks the inputs on the CPU, and the rest, which a CUDA graph can capture.

A check on values, such as an embedding's indices, makes the host wait for the GPU, which a CUDA graph cannot do.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from engine.backends.failures import is_check
from engine.tensors.protobuf import field, fields, parts

# Field numbers and constants of onnx.proto.
_GRAPH, _NODE, _INITIALIZER, _INPUT, _OUTPUT = 7, 1, 5, 11, 12
_NODE_INPUT, _NODE_OUTPUT, _NODE_NAME, _NODE_OP, _ATTRIBUTE, _ATTRIBUTE_GRAPH = 1, 2, 3, 4, 5, 6
_NAME, _TENSOR_DIMS, _TENSOR_TYPE, _TENSOR_NAME, _TENSOR_DATA, _TENSOR_EXTERNAL = 1, 1, 2, 8, 9, 13
_TO_AXES = (2, 1, 2, 1)  # ValueInfoProto.type.tensor_type.shape.dim
_AXIS_NAME, _INT64, _FLOAT16 = 2, 7, 10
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


class GuardedGraph:
    """It parses the model in place, so that a mapped file costs no memory until a part is asked for."""

    def __init__(self, model: memoryview) -> None:
        self._model = model
        self._nodes = [
            _Node(node, _texts(node, _NODE_INPUT), _texts(node, _NODE_OUTPUT)) for node in parts(model, _GRAPH, _NODE)
        ]
        self._constants = {_text(tensor, _TENSOR_NAME): tensor for tensor in parts(model, _GRAPH, _INITIALIZER)}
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
        rest = (field(n, x if isinstance(x, int) else bytes(x)) for n, x in fields(self._model) if n != _GRAPH)
        return b"".join(rest) + field(_GRAPH, b"".join(graph))
