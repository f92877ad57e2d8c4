"""The legalisation pass: corrects the nodes that ONNX Runtime miscomputes, and rewrites those without a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

import onnx
import onnx_ir as ir

from engine.errors import Code, GraphferryError
from engine.graph.builder import Builder, type_variables, variable_at
from engine.graph.describe import SOURCE_MODULE, SOURCE_OP, dtype_name
from engine.importer.unsupported import by_operator, finding, listed
from engine.passes.corrections.ranges import magnitude
from engine.passes.corrections.registry import correct, final, is_final
from engine.passes.legalise.expansions import EXPANSIONS
from engine.passes.legalise.kernels import fill_in_dtypes, has_kernel, runs_in_float32
from engine.passes.nodes import NoExactFormError, is_on_tensors, operator_name
from engine.passes.optimiser_guards.no_ops import keep_near_no_op
from engine.passes.rewriter import attributes_of, replace_nodes

_T = ir.DataType
Dtypes = dict[str, ir.DataType]
"""The dtype of each of an operator's type variables."""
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
_FLOAT64_EXACT_LIMIT = 2**53
_SIGN_AGNOSTIC = frozenset((
    "Where", "Trilu", "CumSum", "NonZero", "Neg", "Einsum", "Gemm", "OneHot", "ReduceSum", "ReduceSumSquare",
    "ReduceProd",
))  # fmt: skip
"""These compute the same bits for uint64 as for int64."""
_HEAVY = frozenset(("MatMul", "Gemm", "Conv", "ConvTranspose", "BatchNormalization", "LSTM", "GRU", "RNN"))
_NO_ARITHMETIC = frozenset(("Constant", "Identity", "Cast", "CastLike"))


def legalise(model: ir.Model, exact_halves: bool, skip: Collection[str] = ()) -> tuple[bool, set[str]]:
    """Returns whether the model changed, and the operators that were corrected. Those in `skip` are not corrected.

    ONNX Runtime computes float16 nodes in float32 and does not round between them. `exact_halves` inserts the casts
    that round, except around the compute-heavy nodes that a GPU should run in float16.
    A node with unknown dtypes, or with no kernel in any dtype, is left for ONNX Runtime to report.
    """
    own, corrected, refused = set(model.graph.all_nodes()), set(), []

    def rewritten(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
        fill_in_dtypes(node, build.opset)
        try:
            if operator_name(node) in skip or not (results := correct(build, node)):
                return _legalise_dtypes(build, node, exact_halves)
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


def _legalise_dtypes(build: Builder, node: ir.Node, exact_halves: bool) -> Sequence[ir.Value]:
    """Replaces a node that has no kernel for its dtypes with casts around it, or else with its expansion."""
    if (dtypes := _bound_dtypes(node, build.opset)) is None:
        return []
    if results := keep_near_no_op(build, node):
        return results
    if has_kernel(node.op_type, build.opset, dtypes):
        return []
    if (not exact_halves or node.op_type in _HEAVY) and runs_in_float32(node.op_type, build.opset, dtypes):
        return []
    if results := _recast(build, node, dtypes, _lossless_dtypes(node, dtypes)) or _expand(build, node):
        return results
    narrower = [(dtype, *_WIDER.get(dtype, ()), *_NARROWER.get(dtype, ())) for dtype in dtypes.values()]
    if any(has_kernel(node.op_type, build.opset, choice) for choice in _combinations(dtypes, narrower)):
        wide = next(dtype for dtype in dtypes.values() if dtype in _NARROWER)
        raise NoExactFormError(f"it has no kernel for {dtype_name(wide)}, and another dtype would lose digits")
    return []


def _bound_dtypes(node: ir.Node, opset: int) -> Dtypes | None:
    """None unless the node is a standard operator that computes on tensors of known dtypes."""
    if node.domain or node.op_type in _NO_ARITHMETIC or not onnx.defs.has(node.op_type, opset):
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


def _combinations(dtypes: Dtypes, options: Sequence[Sequence[ir.DataType]]) -> Iterator[Dtypes]:
    return (dict(zip(dtypes, choice, strict=True)) for choice in itertools.product(*options))


def _lossless_dtypes(node: ir.Node, dtypes: Dtypes) -> Iterator[Dtypes]:
    """The combinations of dtypes in which the node gives the same result."""

    def others(dtype: ir.DataType) -> tuple[ir.DataType, ...]:
        if dtype == _T.UINT64 and node.op_type in _SIGN_AGNOSTIC:
            return (_T.INT64,)
        if dtype.is_integer() and node.op_type == "Gemm":  # in float64 its products would round, and not wrap
            return ()
        if dtype == _T.DOUBLE and node.op_type == "Multinomial":  # its result is a random draw
            return (_T.FLOAT,)
        if dtype == _T.UINT64 and node.op_type == "Pow" and dtypes["T"].is_floating_point():  # only an exponent
            return (_T.DOUBLE,)
        operands = (value for value in node.inputs if value is not None and value.dtype == dtype)
        if dtype == _T.INT64 and all(magnitude(value) < _FLOAT64_EXACT_LIMIT for value in operands):
            return (_T.DOUBLE,)
        return _WIDER.get(dtype, ())

    return _combinations(dtypes, [(dtype, *others(dtype)) for dtype in dtypes.values()])


def _recast(build: Builder, node: ir.Node, dtypes: Dtypes, choices: Iterator[Dtypes]) -> Sequence[ir.Value]:
    """Runs the node in the first of `choices` that has a kernel, with casts before and after."""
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
