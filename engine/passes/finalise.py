"""The last steps for every ONNX model, converted or uploaded: run the passes, then serialise."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator
from typing import IO, Any

import onnx_ir as ir
from google.protobuf.message import EncodeError
from onnx_ir.passes import common as passes

from engine.backends.onnxruntime.session import DATA_FILE, OnnxFiles
from engine.errors import Code, GraphferryError
from engine.passes.legalise.rewrite import legalise
from engine.passes.optimiser_guards.fusions import guard_fusions
from engine.passes.rewriter import infer_shapes

ONE_FILE_LIMIT = 2**31 - 2**26
"""Bytes of weights that one file can hold. Protobuf's limit is 2 GiB, and the nodes need room too."""
_MIN_EXTERNAL_ELEMENTS = 256
"""Tensors with fewer elements stay in the graph: they may be shapes or axes, which shape inference must read."""
_ALIGNMENT = 64


def finalise(model: ir.Model, *, exact_halves: bool, skip: Collection[str] = frozenset()) -> set[str]:
    """Rewrites the model so that ONNX Runtime computes it correctly, or raises. Returns the corrected operators.

    Operators in `skip` are not corrected, so that a caller can measure what their correction changes.
    """
    changed, corrected = legalise(model, exact_halves, skip)
    if changed:
        passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    infer_shapes(model)
    guard_fusions(model)
    return corrected


def serialise(model: ir.Model) -> OnnxFiles:
    """Serialises to one file or, above ONE_FILE_LIMIT, streams the weights to a temporary data file uncopied."""
    if sum(tensor.nbytes for tensor in _tensors(model)) <= ONE_FILE_LIMIT:
        return OnnxFiles(ir.to_proto(model).SerializeToString())
    # Only the main graph's initializers can be given to ONNX Runtime without a path.
    passes.LiftConstantsToInitializersPass(size_limit=_MIN_EXTERNAL_ELEMENTS)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.NameFixPass()(model)
    moved = {
        value: tensor
        for value in model.graph.initializers.values()
        if (tensor := value.const_value)
        and tensor.dtype != ir.DataType.STRING
        and tensor.size >= _MIN_EXTERNAL_ELEMENTS
    }
    weights = tempfile.NamedTemporaryFile(suffix=".data")  # noqa: SIM115
    try:
        for value, tensor in moved.items():
            value.const_value = _append(weights, tensor, str(value.name))
        weights.flush()
        return OnnxFiles(ir.to_proto(model).SerializeToString(), weights if moved else None, release_weights=True)
    except EncodeError:
        raise GraphferryError(
            Code.TOO_LARGE, "The model's nodes and strings alone take more than ONNX's limit of 2 GiB. Split it."
        ) from None
    finally:
        for value, tensor in moved.items():
            value.const_value = tensor


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (value.const_value for value in graph.initializers.values() if value.const_value)
        for node in graph:
            yield from (entry.value for entry in node.attributes.values() if entry.type == ir.AttributeType.TENSOR)


def _append(file: IO[bytes], tensor: Any, name: str) -> ir.ExternalTensor:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    if isinstance(tensor, ir.Tensor) and not tensor.numpy().flags.c_contiguous:
        file.write(tensor.tobytes())  # tofile would write it element by element
    else:
        tensor.tofile(file)
    return ir.ExternalTensor(DATA_FILE, offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=name)
