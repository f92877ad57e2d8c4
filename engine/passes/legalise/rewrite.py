"""The pass itself: each node that ONNX Runtime gets wrong is corrected, and each without a kernel is rewritten."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from engine.errors import Code, GraphferryError
from engine.graph.builder import Builder, type_variables, variable_at
from engine.graph.describe import SOURCE_MODULE, SOURCE_OP, dtype_name
from engine.importer.unsupported import by_operator, finding, listed
from engine.passes.corrections.ranges import magnitude
from engine.passes.corrections.registry import correct, final, is_final, operator_name
from engine.passes.legalise.dtypes import fill_in_dtypes
from engine.passes.legalise.expansions import EXPANSIONS
from engine.passes.legalise.kernels import has_kernel, widens_itself
from engine.passes.nodes import NoExactFormError, is_on_tensors
from engine.passes.rewriter import attributes_of, replace_nodes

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
_WHOLE_IN_FLOAT64 = 2**53
_SIGN_BLIND = frozenset((
    "Where", "Trilu", "CumSum", "NonZero", "Neg", "Einsum", "Gemm", "OneHot", "ReduceSum", "ReduceSumSquare",
    "ReduceProd",
))  # fmt: skip
"""These compute the same bits for uint64 as for int64."""
_HEAVY = frozenset(("MatMul", "Gemm", "Conv", "ConvTranspose", "BatchNormalization", "LSTM", "GRU", "RNN"))
_HOLD_NO_ARITHMETIC = frozenset(("Constant", "Identity", "Cast", "CastLike"))


def legalise(model: ir.Model, exact_halves: bool, skip: Collection[str] = ()) -> tuple[bool, set[str]]:
    """Whether the model was changed, and which of its operators were corrected. Those in `skip` are not.

    Where ONNX Runtime widens float16 nodes itself, it skips the rounding between them. `exact_halves` writes those
    casts out, except around the heavy nodes that a GPU should run in float16.
    Nodes whose dtypes are unknown, or that have no kernel in any dtype, are left for ONNX Runtime to report.
    """
    own, corrected, refused = set(model.graph.all_nodes()), set(), []

    def rewritten(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
        fill_in_dtypes(node, build.opset)
        try:
            if operator_name(node) in skip or not (results := correct(build, node)):
                return _with_a_kernel(build, node, exact_halves)
        except (NoExactFormError, onnx.defs.SchemaError) as error:
            reason = str(error) if isinstance(error, NoExactFormError) else f"opset {build.opset} cannot correct it"
            origin = node.metadata_props
            op, source = (origin[SOURCE_OP], "") if SOURCE_OP in origin else (node.op_type, node.name or "")
            refused.append(finding(op, origin.get(SOURCE_MODULE, ""), source, reason))
            return []
        if node in own:
            corrected.add(operator_name(node))
        return results

    changed = replace_nodes(model, rewritten)
    if found := by_operator(refused):
        raise GraphferryError(
            Code.UNSUPPORTED_OP,
            f"ONNX Runtime would not give this model's answer. {listed(found)}. Change the operator or its dtype in "
            "the model or, for a PyTorch file, convert with runtime=auto.",
            unsupported=found,
        )
    return changed, corrected


def _with_a_kernel(build: Builder, node: ir.Node, exact_halves: bool) -> Sequence[ir.Value]:
    dtypes = bound_dtypes(node, build.opset)
    if dtypes is None or (has_kernel(node.op_type, build.opset, dtypes) and not _looks_like_no_op(node)):
        return []
    if (not exact_halves or node.op_type in _HEAVY) and widens_itself(node.op_type, build.opset, dtypes):
        return []
    if (
        results := _disguise(build, node)
        or _recast(build, node, dtypes, _choices(node, dtypes))
        or _expand(build, node)
    ):
        return results
    narrower = [(dtype, *_WIDER.get(dtype, ()), *_NARROWER.get(dtype, ())) for dtype in dtypes.values()]
    if any(has_kernel(node.op_type, build.opset, choice) for choice in _combinations(dtypes, narrower)):
        wide = next(dtype for dtype in dtypes.values() if dtype in _NARROWER)
        raise NoExactFormError(f"it has no kernel for {dtype_name(wide)}, and another dtype would lose digits")
    return []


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
    if not is_on_tensors(node):
        return None
    variables, _, _ = type_variables(node.op_type, opset)
    dtypes = {}
    for position, value in enumerate(node.inputs):
        if value is not None:
            if not isinstance(value.type, ir.TensorType):
                return None
            dtypes[variable_at(variables, position)] = value.type.dtype
    return dtypes


Dtypes = dict[str, ir.DataType]


def _combinations(dtypes: Dtypes, options: Sequence[Sequence[ir.DataType]]) -> Iterator[Dtypes]:
    return (dict(zip(dtypes, choice, strict=True)) for choice in itertools.product(*options))


def _choices(node: ir.Node, dtypes: Dtypes) -> Iterator[Dtypes]:
    """The dtypes in which the node loses nothing."""

    def others(dtype: ir.DataType) -> tuple[ir.DataType, ...]:
        if dtype == _T.UINT64 and node.op_type in _SIGN_BLIND:
            return (_T.INT64,)
        if dtype.is_integer() and node.op_type == "Gemm":  # in float64 its products would round, and not wrap
            return ()
        if dtype == _T.DOUBLE and node.op_type == "Multinomial":  # its result is a random draw
            return (_T.FLOAT,)
        if dtype == _T.UINT64 and node.op_type == "Pow" and dtypes["T"].is_floating_point():  # only an exponent
            return (_T.DOUBLE,)
        operands = (value for value in node.inputs if value is not None and value.dtype == dtype)
        if dtype == _T.INT64 and all(magnitude(value) < _WHOLE_IN_FLOAT64 for value in operands):
            return (_T.DOUBLE,)
        return _WIDER.get(dtype, ())

    return _combinations(dtypes, [(dtype, *others(dtype)) for dtype in dtypes.values()])


def _recast(build: Builder, node: ir.Node, dtypes: Dtypes, choices: Iterator[Dtypes]) -> Sequence[ir.Value]:
    """The same node in dtypes that have a kernel, between casts."""
    chosen = next((choice for choice in choices if has_kernel(node.op_type, build.opset, choice)), None)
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
        if is_final(node):
            final(result)
        results.append(build.cast(result, wanted) if wanted else result)
    return results


def _expand(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
    if node.op_type not in EXPANSIONS or build.opset < 13:
        return []
    result = EXPANSIONS[node.op_type](build, *node.inputs, **attributes_of(node))
    return [] if result is None else [result]
