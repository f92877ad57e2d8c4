"""Complex tensors, each held as a real part and an imaginary part."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.importer.interpreter import operators
from engine.lower.rules.helpers import (
    Promotion,
    Scalar,
    as_tensor,
    complex_rule,
    constant_of,
    inverse,
    is_taped,
    promote,
    rule,
    same_size,
)
from engine.lower.tracing.aliasing import TensorData, binding_of
from engine.lower.tracing.tracer import current
from engine.torch_private import untraced


def parts(z: Tensor | Scalar, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of any tensor or number, in the real `dtype` if one is given."""
    if not isinstance(z, Tensor):
        z = as_tensor(z, torch.complex128 if isinstance(z, complex) else torch.float64)
    if not z.is_complex():
        real, imaginary = z, torch.zeros_like(z)
    elif (constant := constant_of(z)) is not None:
        with untraced():
            pair = constant.real.clone(), constant.imag.clone()
        real, imaginary = map(current().lift, pair)
    else:
        found = binding_of(z).content.parts
        assert found is not None
        real, imaginary = map(current().copy, found)
    return real.to(dtype or real.dtype), imaginary.to(dtype or real.dtype)


@rule("complex", tape_parts=True)
def join(real: Tensor, imaginary: Tensor) -> Tensor:
    real, imaginary = map(current().copy, torch.broadcast_tensors(real, imaginary))
    return current().make(real.shape, real.dtype.to_complex(), TensorData(parts=(real, imaginary)))


@rule("polar", tape_parts=True)
def polar(size: Tensor, angle: Tensor) -> Tensor:
    return join(size * angle.cos(), size * angle.sin())


@rule("view_as_complex", tape_parts=True)
def view_as_complex(x: Tensor) -> Tensor:
    same_size(x.shape[-1], 2)
    return join(x.select(-1, 0), x.select(-1, 1))


@complex_rule("view_as_real")
def view_as_real(z: Tensor) -> Tensor:
    return torch.stack(parts(z), -1)


inverse("view_as_complex")(lambda _, new: view_as_real(new))
inverse("view_as_real")(lambda _, new: view_as_complex(new))


@complex_rule("real")
def real_part(z: Tensor) -> Tensor:
    return parts(z)[0]


@complex_rule("imag")
def imaginary_part(z: Tensor) -> Tensor:
    return parts(z)[1]


inverse("real")(lambda z, new: join(new, parts(z)[1]) if z.is_complex() else new)
inverse("imag")(lambda z, new: join(parts(z)[0], new))


@complex_rule("_conj", "_conj_physical", "conj_physical")
def conjugate(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return join(real, -imaginary)


inverse("_conj")(lambda _, new: conjugate(new))


@complex_rule("_to_copy", "prims::convert_element_type")
def to_copy(z: Tensor, dtype: torch.dtype | None, *_: Any) -> Tensor:
    dtype = dtype or z.dtype
    if dtype == torch.bool:
        return z != 0
    return join(*parts(z, dtype.to_real())) if dtype.is_complex else parts(z)[0].to(dtype)


def _spreading_nan(z: Tensor) -> Tensor:
    """PyTorch promotes a real factor to complex, and its imaginary zero carries a NaN from each part to the other."""
    real, imaginary = parts(z)
    return join(real + imaginary * 0, imaginary + real * 0)


_SCALED = {"add": 1, "sub": 1, "rsub": 0, "mean": 0}
"""For each operator, the position of the argument that PyTorch multiplies by a number, even if that is 1."""


def _separately(name: str, data: tuple[int, ...]) -> None:
    """Registers an operator that applies to each part separately. It is linear in the arguments at positions `data`."""
    target = operators.find(name)
    assert target is not None

    @complex_rule(name)
    def on_parts(*args: Any) -> Any:
        given = [
            leaf for i in data for leaf in (args[i] if isinstance(args[i], list) else [args[i]]) if leaf is not None
        ]
        dtype = next((arg for arg in args if isinstance(arg, torch.dtype)), None) or promote(*given)
        if not dtype.is_complex or any(isinstance(arg, complex) for i, arg in enumerate(args) if i not in data):
            return NotImplemented
        scaled = _SCALED.get(name.partition(".")[0])
        if scaled is not None and isinstance(z := args[scaled], Tensor):
            args = (*args[:scaled], _spreading_nan(z), *args[scaled + 1 :])

        def part(arg: Any, side: int, is_data: bool) -> Any:
            if isinstance(arg, list) and is_data:
                return [part(item, side, True) for item in arg]
            if isinstance(arg, Tensor) and is_data:
                return parts(arg, dtype.to_real())[side]
            if isinstance(arg, torch.dtype):
                return arg.to_real()
            if is_data and isinstance(arg, complex):
                return (arg.real, arg.imag)[side]
            return 0 if is_data and side and arg else arg

        real, imaginary = (
            operators.invoke(target, [part(a, side, i in data) for i, a in enumerate(args)]) for side in (0, 1)
        )
        return join(real, imaginary) if isinstance(real, Tensor) else list(map(join, real, imaginary))


_LINEAR_IN = {
    (): "zeros empty.memory_format",
    (0,): """
        alias detach clone contiguous lift_fresh resolve_conj resolve_neg view _unsafe_view reshape flatten.using_ints
        unsqueeze squeeze squeeze.dim squeeze.dims permute t transpose.int expand slice.Tensor narrow select.int
        split.Tensor split_with_sizes chunk unbind.int diagonal unfold cat stack repeat flip roll tril triu diag_embed
        index.Tensor index_select gather masked_select neg sum sum.dim_IntList mean mean.dim cumsum zeros_like
        empty_like new_zeros new_empty zero reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
        _pad_circular
    """,
    (1,): "full",
    (0, 1): """
        add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar copy slice_scatter select_scatter
        fill.Scalar fill.Tensor full_like
    """,
    (0, 2): "constant_pad_nd masked_fill.Scalar index_put",
    (0, 3): "scatter.src scatter_add index_add index_copy",
    (1, 2): "where.self",
}
for _data, _names in _LINEAR_IN.items():
    for _name in _names.split():
        _separately(_name, _data)


def _is_complex(z: Tensor | Scalar) -> bool:
    return z.is_complex() if isinstance(z, Tensor) else isinstance(z, complex)


def _product(times: Callable[[Tensor, Tensor], Tensor], z: Tensor, w: Tensor | Scalar) -> Tensor:
    dtype = promote(z, w).to_real()
    if isinstance(w, Tensor) and not z.is_complex():
        w = _spreading_nan(w)
    elif not _is_complex(w):
        z = _spreading_nan(z)
    (a, b), (c, d) = parts(z, dtype), parts(w, dtype)
    if not _is_complex(w):
        return join(times(a, c), times(b, c))
    if not _is_complex(z):
        return join(times(a, c), times(a, d))
    return join(times(a, c) - times(b, d), times(a, d) + times(b, c))


complex_rule("mul.Tensor", "mul.Scalar")(partial(_product, torch.mul))
complex_rule("matmul", "mm", "bmm", "mv", "dot")(partial(_product, torch.matmul))


@complex_rule("reciprocal")
def reciprocal(z: Tensor) -> Tensor:
    return conjugate(z) / z.abs() / z.abs()


@complex_rule("div.Tensor", "div.Scalar")
def divide(z: Tensor, w: Tensor | Scalar) -> Tensor:
    dtype = promote(z, w)
    return z * reciprocal(as_tensor(w, dtype)) if _is_complex(w) else _product(torch.div, z, w)


@complex_rule("abs")
def absolute(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    if is_taped():  # the norm's gradient at zero is zero too
        return torch.linalg.vector_norm(view_as_real(z).double(), 2, -1).to(real.dtype)  # type: ignore[no-any-return]
    if real.dtype == torch.float64:
        return real.hypot(imaginary)
    return (real.double() ** 2 + imaginary.double() ** 2).sqrt().to(real.dtype)


@rule("angle", tape_parts=True)
def angle_of_real(x: Tensor) -> Tensor:
    x = x.to(promote(x, kind=Promotion.INT_TO_FLOAT))
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@complex_rule("angle")
def angle(z: Tensor) -> Tensor:
    return torch.atan2(*reversed(parts(z)))


@complex_rule("sgn")
def direction(z: Tensor) -> Tensor:
    return z / torch.where(z.abs() == 0, 1, z.abs())


@complex_rule("exp")
def exp(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return polar(real.exp(), imaginary)


@complex_rule("log")
def log(z: Tensor) -> Tensor:
    return join(z.abs().log(), z.angle())


@complex_rule("pow.Tensor_Scalar")
def power(z: Tensor, exponent: Scalar) -> Tensor:
    if isinstance(exponent, complex):
        return (z.to(promote(z, exponent)).log() * exponent).exp()
    return z * z if exponent == 2 else polar(z.abs() ** exponent, z.angle() * exponent)


@complex_rule("sqrt")
def sqrt(z: Tensor) -> Tensor:
    return power(z, 0.5)


@complex_rule("eq.Tensor", "eq.Scalar")
def equal(z: Tensor, w: Tensor | Scalar) -> Tensor:
    (a, b), (c, d) = (parts(operand, promote(z, w).to_real()) for operand in (z, w))
    return (a == c) & (b == d)


@complex_rule("ne.Tensor", "ne.Scalar")
def not_equal(z: Tensor, w: Tensor | Scalar) -> Tensor:
    return ~equal(z, w)


@complex_rule("isnan")
def isnan(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return real.isnan() | imaginary.isnan()


@complex_rule("linalg_vector_norm")
def vector_norm(z: Tensor, order: Scalar, dims: list[int] | None, keep: bool, _dtype: torch.dtype | None) -> Tensor:
    return torch.linalg.vector_norm(z.abs(), order, dims, keep)  # type: ignore[no-any-return]
