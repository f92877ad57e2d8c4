"""ONNX models with inputs on which CUDA's kernels are known to differ from the CPU's."""

import io

import numpy as np
import onnx
import onnx_ir as ir

from engine.backends.base import SessionConfig
from engine.backends.onnxruntime.cuda_session import CudaSession
from engine.backends.onnxruntime.input_asserts import without_weights
from engine.passes.corrections.cuda import correct_for_cuda
from tests.support.onnx_models import with_weights

INF, LOWEST = np.inf, float(np.finfo(np.float32).min)
ROWS = np.float32([[-INF, -INF], [LOWEST, -INF], [-INF, 3]])
TABLE = np.arange(40_000, dtype=np.float32).reshape(-1, 2)

DIFFERENCES = {
    "maximum": (with_weights("(float[n, 2] x) => (y) { y = ReduceMax<keepdims = 0>(x, axes) }", axes=[1]), {"x": ROWS}, [-INF, LOWEST, 3]),
    "minimum": (with_weights("(float[n, 2] x) => (y) { y = ReduceMin(x, axes) }", axes=[1]), {"x": -ROWS}, [[INF], [-LOWEST], [-3]]),
    "position": (with_weights("(float[n, 2] x) => (y) { y = ArgMax<axis = 1, keepdims = 0>(x) }"), {"x": ROWS}, [0, 0, 1]),
    "repeated indices": (
        with_weights("(int64[2, 3] x, int64[2, k] i, int64[2, k] u) => (y) { y = ScatterElements<axis = -1>(x, i, u) }"),
        {"x": np.full((2, 3), 9), "i": np.array([[0, 2, 0, -1], [1, 1, 1, 1]]), "u": np.array([[8, 7, 6, 5], [1, 4, 3, 2]])},
        [[6, 9, 5], [9, 2, 9]],
    ),
}  # fmt: skip
"""A model, its inputs and the right result."""

OUT_OF_RANGE = {
    "embedding": (
        with_weights("(int32[n] i) => (y) { y = Gather(table, i) }", table=TABLE),
        {"i": np.int32([1, -20_000])}, [[2, 3], [0, 1]], {"i": np.int32([1, 20_000])}, {"i": np.int32([-20_001, 0])},
    ),
    "free axis, opset 11": (
        with_weights("(float[1, n] x, int64[1, 1] i) => (y) { y = GatherElements<axis = 1>(x, i) }", 11),
        {"x": TABLE[:1], "i": np.array([[1]])}, [[1]], {"x": TABLE[:1], "i": np.array([[2]])}, {"x": TABLE[:1], "i": np.array([[2**63 - 1]])},
    ),
    "coordinates": (
        with_weights("(float[n, 2] x, int64[1, 2] i) => (y) { y = GatherND(x, i) }"),
        {"x": TABLE[:3], "i": np.array([[2, -1]])}, [5], {"x": TABLE[:3], "i": np.array([[0, 2]])},
    ),
}  # fmt: skip
"""A model, valid inputs with their result, and inputs to refuse."""


def corrected(model):
    parsed = ir.from_proto(onnx.load_from_string(without_weights(memoryview(model))))
    assert correct_for_cuda(parsed, checks_indices=True)
    return ir.to_proto(parsed).SerializeToString()


def session(folder, model, device):
    (folder / "model.onnx").write_bytes(model)
    with (folder / "model.onnx").open("rb") as file:
        return CudaSession(file, None, SessionConfig(device, 1), io.BytesIO(corrected(model)))
