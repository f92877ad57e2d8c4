"""The pass itself: each node without a kernel is widened, expanded, or as a last resort narrowed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from engine.lower.builder import Builder, type_variables, variable_at
from engine.lower.legalise.expansions import EXPANSIONS
from engine.lower.legalise.kernels import has_kernel, widens_itself
from engine.lower.legalise.replace import attributes_of, replace_nodes

_T = ir.DataType
_WIDER = {
    _T.BOOL: (_T.UINT8, _T.INT32, _T.INT64, _T.FLOAT),
    _T.UINT8: (_T.INT32, _T.INT64, _T.FLOAT),
    _T.INT8: (_T.INT32, _T.INT64, _T.FLOAT),
    _T.UINT16: (_T.INT32, _T.INT64, _T.FLOAT),
    _T.INT16: (_T.INT32, _T.INT64, _T.FLOAT),
    _T.UINT32: (_T.INT64, _T.DOUBLE),
    _T.INT32: (_T.INT64, _T.DOUBLE),
    _T.FLOAT16: (_T.FLOAT,),
    _T.BFLOAT16: (_T.FLOAT,),
}
_NARROWER = {_T.DOUBLE: (_T.FLOAT,), _T.INT64: (_T.DOUBLE, _T.FLOAT), _T.UINT64: (_T.DOUBLE, _T.FLOAT)}
_SIGN_BLIND = frozenset(("Where", "Trilu", "CumSum", "NonZero", "Neg", "Einsum"))
"""These compute the same bits for uint64 as for int64."""
_HEAVY = frozenset(("MatMul", "Gemm", "Conv", "ConvTranspose", "BatchNormalization", "LSTM", "GRU", "RNN"))
_HOLD_NO_ARITHMETIC = frozenset(("If", "Loop", "Scan", "Constant", "Identity", "Cast", "CastLike"))


def legalise(model: ir.Model, exact_halves: bool) -> tuple[bool, list[str]]:
    """Whether the model was changed, and the operators that now compute with fewer digits.

    Where ONNX Runtime widens float16 nodes itself, it skips the rounding between them. `exact_halves` writes those
    casts out, except around the heavy nodes that a GPU should run in float16.
    Nodes whose dtypes are unknown, or that nothing can help, are left for ONNX Runtime to report.
    """
    narrowed = set()

    def legal(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
        dtypes = bound_dtypes(node, build.opset)
        if dtypes is None or (has_kernel(node.op_type, build.opset, dtypes) and not _looks_like_no_op(node)):
            return []
        if (not exact_halves or node.op_type in _HEAVY) and widens_itself(node.op_type, build.opset, dtypes):
            return []
        results = _disguise(build, node) or _recast(build, node, dtypes, lossy=False) or _expand(build, node)
        if not results and (results := _recast(build, node, dtypes, lossy=True)):
            narrowed.add(node.op_type)
        return results

    return replace_nodes(model, legal), sorted(narrowed)


def _looks_like_no_op(node: ir.Node) -> bool:
    """ONNX Runtime removes `x + 0` and `x * 1`, but tests the constant as a float32. It would remove `x + 1e-300`."""
    neutral = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(node.op_type)
    for value in node.inputs if neutral is not None else ():
        if (
            value is not None
            and value.dtype == _T.DOUBLE
            and value.const_value is not None
            and value.const_value.size == 1
        ):
            number = value.const_value.numpy().item()
            if number != neutral and abs(number) < 2 and np.float32(number) == neutral:
                return True
    return False


def _disguise(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
    if not _looks_like_no_op(node):
        return []
    a, b = node.inputs
    if node.op_type in ("Add", "Sub"):
        return [build.Sum(a, b if node.op_type == "Add" else build.Neg(b))]
    return [build.single(node.op_type, build.Neg(a), build.Neg(b))]


def bound_dtypes(node: ir.Node, opset: int) -> dict[str, ir.DataType] | None:
    """The dtype of each type variable, for a standard node that computes on tensors."""
    if node.domain or node.op_type in _HOLD_NO_ARITHMETIC or not onnx.defs.has(node.op_type, opset):
        return None
    if "Sequence" in node.op_type.removeprefix("ReverseSequence") or node.op_type.startswith("Optional"):
        return None
    variables, _, _ = type_variables(node.op_type, opset)
    dtypes = {}
    for position, value in enumerate(node.inputs):
        if value is not None:
            if not isinstance(value.type, ir.TensorType):
                return None
            dtypes[variable_at(variables, position)] = value.type.dtype
    return dtypes


def _choices(op_type: str, dtypes: dict[str, ir.DataType], lossy: bool) -> Iterator[dict[str, ir.DataType]]:
    options = []
    for dtype in dtypes.values():
        same_bits = (_T.INT64,) if dtype == _T.UINT64 and op_type in _SIGN_BLIND else ()
        options.append((dtype, *_WIDER.get(dtype, same_bits), *(_NARROWER.get(dtype, ()) if lossy else ())))
    return (dict(zip(dtypes, choice, strict=True)) for choice in itertools.product(*options))


def _recast(build: Builder, node: ir.Node, dtypes: dict[str, ir.DataType], lossy: bool) -> Sequence[ir.Value]:
    """The same node in dtypes that have a kernel, between casts."""
    chosen = next((c for c in _choices(node.op_type, dtypes, lossy) if has_kernel(node.op_type, build.opset, c)), None)
    if chosen is None:
        return []
    input_variables, output_variables, _ = type_variables(node.op_type, build.opset)
    inputs = [
        value and build.cast(value, chosen[variable_at(input_variables, i)]) for i, value in enumerate(node.inputs)
    ]
    results = []
    for position, result in enumerate(build.node(node.op_type, inputs, attributes_of(node), len(node.outputs))):
        old = node.outputs[position]
        wanted = old.dtype or dtypes.get(variable_at(output_variables, position))
        result.shape = old.shape
        results.append(build.cast(result, wanted) if wanted else result)
    return results


def _expand(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
    if node.op_type not in EXPANSIONS or build.opset < 13:
        return []
    result = EXPANSIONS[node.op_type](build, *node.inputs, **attributes_of(node))
    return [] if result is None else [result]
