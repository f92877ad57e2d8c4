"""Gemm and MatMul."""

from __future__ import annotations

import math

from engine.codegen.ir.operations import apply, multiply, over_rows
from engine.codegen.ir.tensors import LazyTensor, Rows, common_shape, filled, reshape, squeeze, transpose, unsqueeze
from engine.codegen.refusals import AcrossBatchError, NoCppFormError
from engine.codegen.rules.context import CodegenContext, rule


def _matrix_product(a: LazyTensor, b: LazyTensor) -> LazyTensor:
    a_sums_rows, b_sums_rows = a.is_batch(a.rank - 1), b.is_batch(b.rank - 2)
    if a_sums_rows or b_sums_rows:
        if not (a.rows and b.rows and a_sums_rows == b_sums_rows and a.rows.outer == b.rows.outer):
            raise AcrossBatchError
        return over_rows("Add", multiply(a, b).with_rows(Rows(0)))
    # The result's batch axis comes from broadcasting the operands, with the summed axis set to 1.
    left, right = (*a.shape[:-1], 1), (*b.shape[:-2], 1, b.shape[-1])
    shape, rows = common_shape([filled(left, 0, a.dtype, a.rows), filled(right, 0, b.dtype, b.rows)])
    if b.rank == 2:  # one tall matrix is quicker than a stack of short ones
        a = reshape(a.with_rows(a.rows and Rows(0)), [math.prod(a.shape[:-1]), a.shape[-1]], a.rows and 0)
    return reshape(multiply(a, b), shape).with_rows(rows)


@rule("MatMul")
def matmul(ctx: CodegenContext) -> LazyTensor:
    a, b = ctx.tensors
    result = _matrix_product(unsqueeze(a, [0]) if a.rank == 1 else a, unsqueeze(b, [1]) if b.rank == 1 else b)
    return squeeze(result, [axis for axis, x in ((result.rank - 2, a), (result.rank - 1, b)) if x.rank == 1])


@rule("Gemm")
def gemm(ctx: CodegenContext) -> LazyTensor:
    if (ctx[0].rank, ctx[1].rank) != (2, 2):
        raise NoCppFormError("has an input that is not a matrix")
    a, b = (transpose(ctx[at], [1, 0]) if ctx.attribute(f"trans{side}") else ctx[at] for at, side in enumerate("AB"))
    result, alpha, beta = _matrix_product(a, b), ctx.attribute("alpha", 1), ctx.attribute("beta", 1)
    if alpha != 1:
        result = apply("Mul", result, alpha)
    if beta and (bias := ctx.optional(2)):
        result = apply("Add", result, bias if beta == 1 else apply("Mul", bias, beta))
    return result
