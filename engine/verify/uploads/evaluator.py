"""Checks single nodes against onnx's reference evaluator in float64, on the inputs they had in the served graph.

The evaluator has bugs and slow operators of its own, so it is used only for the operators listed here.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from engine.passes.optimiser_guards.patterns import constant
from engine.tensors.dtypes import Array
from engine.verify.compare import RELATIVE_TOLERANCES
from engine.verify.uploads.feeds import is_float

_SELECTING = ("Max", "Min", "Clip", "Sign", "Abs", "Relu", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin")
_POINTWISE = ("Sigmoid", "Exp", "Log", "Sqrt", "Sinh", "Cosh", "Elu")
"""Their error is measured relative to each result, however small that is."""
SUMMING = ("ReduceSum", "ReduceMean", "ReduceL1", "GlobalAveragePool", "CumSum")
"""Their error is measured relative to the sum of the terms' magnitudes."""
_DTYPES = ("float32", "float64", "int32", "int64", "uint32", "uint64")
_NORMAL_RANGE = {4: (1e-30, 1e37), 8: (1e-290, 1e300)}
"""By a float's size in bytes. Outside this range, a kernel may underflow or overflow."""


def is_evaluable(node: ir.Node) -> bool:
    return not node.domain and node.op_type in (*_SELECTING, *_POINTWISE, *SUMMING)


def evaluate(proto: onnx.ModelProto | onnx.NodeProto, feed: Mapping[str, Any], opset: int | None = None) -> Any:
    """Returns the list of results, or None if the evaluator fails."""
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return ReferenceEvaluator(proto, opsets={"": opset} if opset else None).run(None, dict(feed))
    except Exception:  # its operators raise whatever NumPy does
        return None


@np.errstate(all="ignore")
def exact_if_wrong(node: ir.Node, opset: int, values: Mapping[str, Any]) -> Array | None:
    """Returns the node's exact result if the one in `values` is wrong. None if it is right or cannot be checked."""
    given: dict[str, Any] = {str(x.name): values.get(str(x.name), constant(x)) for x in node.inputs if x is not None}
    got, data = values.get(str(node.outputs[0].name)), next(iter(given.values()))
    if got is None or any(array is None for array in given.values()):
        return None
    if not data.size or data.dtype.name not in _DTYPES or (node.op_type == "ReduceMean" and not is_float(data)):
        return None
    wide = {name: a.astype(np.float64) if is_float(a) else a for name, a in given.items()}
    proto = ir.serde.serialize_node(node)
    if (results := evaluate(proto, wide, opset)) is None or (exact := np.asarray(results[0])).shape != got.shape:
        return None
    magnitudes = np.abs(exact.astype(np.float64))
    if node.op_type in SUMMING:
        magnitudes = evaluate(proto, wide | {proto.input[0]: np.abs(data.astype(np.float64))}, opset)[0]
    if is_float(got):
        low, high = _NORMAL_RANGE[got.itemsize]
        allowed = RELATIVE_TOLERANCES[got.dtype.name] * magnitudes + low
        is_wrong = ~(np.abs(got - exact) <= allowed) & (magnitudes < high)
        is_wrong |= np.isnan(exact) & ~np.isnan(got)
    else:  # the standard leaves integer overflow unspecified
        is_wrong = (got != exact) & (magnitudes < np.iinfo(got.dtype).max)
    return np.where(is_wrong, exact.astype(got.dtype), got) if is_wrong.any() else None
