"""Evaluates a graph's shape arithmetic symbolically."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from engine.optimise.batchability.context import AnalysisContext
from engine.optimise.batchability.facts import BATCH, ONE, ZERO, Fact, Size, known, never_negative, product
from engine.tensors.dtypes import Array


class _UndecidedError(Exception):
    pass


def at_least(a: Size, b: Size) -> Size | None:
    """1 if a >= b at every size, 0 if at none, and otherwise None."""
    return ONE if never_negative(a - b) else ZERO if never_negative(b - a - 1) else None


def _decided(truth: Size | None) -> Size:
    if truth is None:
        raise _UndecidedError
    return truth


def _equal(a: Size, b: Size) -> Size:
    return ONE if a == b else _decided(ZERO if ZERO in (at_least(a, b), at_least(b, a)) else None)


def _divide(a: Size, b: Size) -> Size:
    if a.is_Integer and b.is_Integer and b:
        return sympy.Integer(int(a / b))
    return _decided(a / b if (a / b).is_integer else None)


def _remainder(a: Size, b: Size) -> Size:
    if a.is_Integer and b.is_Integer and a >= 0 and b > 0:
        return a % b
    return _decided(ZERO if (a / b).is_integer else None)


_BY_ELEMENT: dict[str, Callable[..., Size]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": lambda a, b: sympy.expand(a * b), "Neg": operator.neg,
    "Div": _divide, "Mod": _remainder, "Equal": _equal, "Identity": operator.pos,
    "GreaterOrEqual": lambda a, b: _decided(at_least(a, b)), "Greater": lambda a, b: _decided(at_least(a, b + 1)),
    "LessOrEqual": lambda a, b: _decided(at_least(b, a)), "Less": lambda a, b: _decided(at_least(b, a + 1)),
    "Not": lambda a: 1 - a, "And": operator.mul, "Or": lambda a, b: a + b - a * b,
    "Where": lambda c, a, b: a if a == b or _decided(c if c.is_Integer else None) else b,
    "Max": lambda *all_: reduce(lambda a, b: a if _decided(at_least(a, b)) else b, all_),
    "Min": lambda *all_: reduce(lambda a, b: b if _decided(at_least(a, b)) else a, all_),
    "Abs": lambda a: a if _decided(at_least(a, ZERO)) else -a,
}  # fmt: skip


def evaluate(ctx: AnalysisContext) -> list[Fact] | None:
    """The output's elements, for a node that computes with small integer tensors. None for any other."""
    if ctx.op == "Shape":
        return [known(ctx[0].shape[ctx.attribute("start", 0) : ctx.attribute("end")])]
    if ctx.op == "Size":
        return [known(product(ctx[0].shape))]
    arrays = [fact.elements for fact in ctx.facts if fact.elements is not None]
    if not arrays or len(arrays) != len(ctx.facts) or len(ctx.node.outputs) != 1:
        return None
    try:
        if ctx.op in _BY_ELEMENT:
            result = np.frompyfunc(_BY_ELEMENT[ctx.op], len(arrays), 1)(*arrays)
        else:
            result = _rearrange(ctx, arrays)
    except _UndecidedError:
        return [known(BATCH)] if _is_alternative(ctx) else None
    except (ValueError, IndexError):  # the node would fail at run time
        return None
    return [known(result)] if _fits(result, ctx.node.outputs[0].dtype) else None


def _is_alternative(ctx: AnalysisContext) -> bool:
    """Whether it is the first test in `batch == 1 or batch == other`, which checks that two sizes broadcast.

    Its result is then given a value that depends on the batch size, which an Or accepts only beside a true one.
    """
    output = ctx.node.outputs[0]
    tests_batch_size = ctx.op == "Equal" and any(f.violation for f in ctx.facts) and not any(f.rank for f in ctx.facts)
    return tests_batch_size and not output.is_graph_output() and all(n.op_type == "Or" for n in output.consumers())


def _fits(result: Any, dtype: ir.DataType | None) -> bool:
    """Whether `dtype` holds the result. Sizes fit in 32 bits; a narrower dtype may wrap, so it takes only constants."""
    if dtype is None or not (dtype.is_integer() or dtype == ir.DataType.BOOL):
        return False
    low, high = (0, 1) if dtype == ir.DataType.BOOL else (dtype.min, dtype.max)
    wide = dtype in (ir.DataType.INT32, ir.DataType.INT64)
    return all(low <= n <= high if n.is_Integer else wide for n in np.asarray(result, object).flat)


def _integers(array: Array) -> Array:
    _decided(ONE if all(number.is_Integer for number in array.flat) else None)
    return array.astype(np.int64)


def _rearrange(ctx: AnalysisContext, arrays: list[Array]) -> Any:
    x = arrays[0]

    def integers(position: int, attribute: str = "") -> tuple[int, ...] | None:
        sizes = ctx.sizes(position, attribute)
        return None if sizes is None else tuple(_integers(np.array(sizes, object)).tolist())

    match ctx.op:
        case "Cast" | "CastLike":
            return x
        case "Concat":
            return np.concatenate(arrays, ctx.attribute("axis"))
        case "Gather":
            return np.take(x, _integers(arrays[1]), ctx.attribute("axis", 0))
        case "Squeeze":
            return np.squeeze(x, integers(1, "axes") or None)
        case "Unsqueeze":
            return np.expand_dims(x, integers(1, "axes") or ())
        case "Reshape":
            return x.reshape(_integers(arrays[1]))
        case "ReduceProd" if x.ndim == 1 and not ctx.attribute("noop_with_empty_axes"):
            return np.array([sympy.expand(product(x))]).reshape([1] if ctx.attribute("keepdims", 1) else [])
        case "Slice" if x.ndim == 1 and integers(4) in (None, (1,)):
            (start,), (end,) = integers(1, "starts") or (), integers(2, "ends") or ()
            return x[start:end]
    raise _UndecidedError
