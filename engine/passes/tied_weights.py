"""Stores a weight once where the graph has several copies of it, such as an embedding that is also the output layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from engine.passes.nodes import FLOATS
from engine.tensors.dtypes import Array

_MIN_ELEMENTS = 256
_SAMPLE = 16


def share_tied_weights(model: ir.Model) -> None:
    """A transposed copy becomes a Transpose node, which a runtime folds as it loads the model."""
    graph = model.graph
    kept: dict[Hashable, list[tuple[ir.Value, Array]]] = defaultdict(list)
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or tensor.dtype not in FLOATS or len(tensor.shape) < 2 or tensor.size < _MIN_ELEMENTS:
            continue
        if value.is_graph_input() or value.is_graph_output() or not value.uses():
            continue
        bits = tensor.numpy().view(f"u{tensor.dtype.bitwidth // 8}")
        # Transposing changes neither the set of sizes nor the diagonal.
        similar = kept[tensor.dtype, *sorted(bits.shape), bits.diagonal().flat[:_SAMPLE].tobytes()]
        if (source := _source(value, bits, similar)) is None:
            similar.append((value, bits))
        else:
            value.replace_all_uses_with(source)
            del graph.initializers[name]
            if source.producer():
                similar.insert(0, (source, bits))


def _source(value: ir.Value, bits: Array, similar: list[tuple[ir.Value, Array]]) -> ir.Value | None:
    """One of `similar` that equals `value`, or else a new transpose of one that does."""
    if same := next((other for other, theirs in similar if np.array_equal(theirs, bits)), None):
        return same
    for other, theirs in similar if bits.ndim == 2 else ():
        if np.array_equal(theirs, bits.T):
            assert value.graph is not None
            origin = dict(value.consumers()[0].metadata_props)
            node = ir.node("Transpose", [other], {"perm": [1, 0]}, name=f"{value.name}_tied", metadata_props=origin)
            result = node.outputs[0]
            result.name, result.type, result.shape = value.name, value.type, value.shape
            value.graph.insert_before(value.graph[0], node)
            return result
    return None
