"""Matrix products."""

from __future__ import annotations

from torch import Tensor

from engine.lower.rules.helpers import Scalar, as_tensor, broadcast, known, op, rule, same_size, wrap


@rule("matmul", "mm", "bmm", "mv", "dot", "vdot")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:  # ONNX Runtime mishandles vectors in its fusions and when they are empty
        return matmul(a, b.unsqueeze(1)).select(-1, 0)
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).select(-2, 0)
    same_size(a.shape[-1], b.shape[-2])
    shape = [*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]]
    return a.new_zeros(shape) if known(a.shape[-1] == 0) else wrap(op.MatMul(a, b), shape)


@rule("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.ndim == weight.ndim == 2 and x.is_floating_point() and (bias is None or bias.ndim == 1):
        same_size(x.shape[1], weight.shape[1])
        return wrap(op.Gemm(x, weight, bias, transB=1), [x.shape[0], weight.shape[0]])
    product = x @ weight.t()
    return product if bias is None else product + bias


@rule("addmm", "addmv", "baddbmm")
def add_product(bias: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    product = a @ b
    product = product if known(alpha == 1) else product * as_tensor(alpha, a.dtype)
    if known(beta == 0):  # the bias is then ignored, even where it is NaN
        return product
    return product + (bias if known(beta == 1) else bias * as_tensor(beta, a.dtype))


@rule("addbmm")
def addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    return add_product(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta, alpha)


@rule("bilinear")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    mixed = (a @ weight.transpose(0, 1).flatten(1)).reshape(*a.shape[:-1], weight.shape[0], weight.shape[2])
    result = (mixed @ b.unsqueeze(-1)).select(-1, 0)
    return result if bias is None else result + bias
