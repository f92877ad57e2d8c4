"""Helpers for writing rules: ONNX nodes, symbolic sizes, run-time checks, type promotion and loops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import onnx_ir as ir
import sympy
import torch
from torch import Tensor

from engine.importer.interpreter.builtins import SYMBOLIC
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.rules.index_bounds import stays_within
from engine.lower.symbolic.sizes import INT64, Size, known, maybe_static
from engine.lower.tracing.aliasing import binding_of
from engine.lower.tracing.registry import Function, complex_rule, inverse, rule
from engine.lower.tracing.tracer import current
from engine.tensors.torch_arrays import onnx_dtype
from engine.torch_private import Promotion, assume, elementwise_dtypes, expression, hint, tree_map, untraced

__all__ = ["Function", "Promotion", "Size", "UnsupportedError", "complex_rule", "inverse", "known", "rule"]

aten = torch.ops.aten
Value = ir.Value
Scalar = Any
"""A Python number, or a symbolic one."""
HALF_DTYPES = (torch.float16, torch.bfloat16)
NUMBER_DTYPES = {int: torch.int64, float: torch.float64, bool: torch.bool}
_ANY_SIZE = 7
INF, NAN = math.inf, math.nan


class _Nodes:
    """`op.Add(x, 1)` adds an ONNX node. Its inputs are tensors, values, numbers or lists of sizes."""

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.node(op_type, 1, *inputs, **attributes)[0]

    def node(self, op_type: str, outputs: int, *inputs: Any, **attributes: Any) -> Sequence[Value]:
        tracer = current()
        plain = {name: _attribute(value) for name, value in attributes.items()}
        return tracer.builder.node(op_type, [tracer.operand(item) for item in inputs], plain, outputs)


def _attribute(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return int(onnx_dtype(value))
    if isinstance(value, list | tuple):
        return [_attribute(item) for item in value]
    return int(value) if isinstance(value, bool) else static(value)


op = _Nodes()


def opset() -> int:
    return current().builder.opset


def wrap(value: Value, shape: Sequence[Size]) -> Tensor:
    """An ONNX value as a tensor that PyTorch operators take."""
    return current().wrap(value, list(shape))


def like(value: Value, tensor: Tensor) -> Tensor:
    return wrap(value, tensor.shape)


def number_kind(dtype: torch.dtype) -> type:
    """The type of Python number that `item` gives."""
    return bool if dtype == torch.bool else float if dtype.is_floating_point else int


def new_size() -> Size:
    """A new data-dependent size. The graph reads it from the first value that is wrapped with it."""
    return cast("Size", current().shape_env.computed_number(int, natural=True))


def number_of(value: Value, kind: type, **known: Any) -> Scalar:
    """Turns an ONNX scalar, whose dtype is `NUMBER_DTYPES[kind]`, into a symbolic Python number."""
    number = current().shape_env.computed_number(kind, **known)
    current().sizes.bind(number, value)
    return number


def likely(number: Scalar) -> Scalar:
    """Its value in the example, or a typical value if it comes from a branch or loop. None if it has neither."""
    value = current().shape_env.likely(expression(number))
    return (
        None if value is None else int(value) if value.is_Integer else float(value) if value.is_Number else bool(value)
    )


def constant_of(tensor: Tensor) -> Tensor | None:
    """The tensor's real data if it does not depend on the inputs, otherwise None. Use it under `untraced()`."""
    return binding_of(tensor).content.constant


def is_static(*numbers: Any) -> bool:
    return not any(isinstance(maybe_static(number), SYMBOLIC) for number in numbers)


def static(number: Any) -> Any:
    """Converts to a plain number, which fixes any dynamic axes that it depends on."""
    if not isinstance(number, SYMBOLIC):
        return number
    if hint(number) is None:
        raise UnsupportedError("an argument that must be constant depends on tensor data")
    return float(number) if isinstance(number, torch.SymFloat) else int(number)


def require(condition: Any, reason: str) -> None:
    current().checks.require(condition, reason)


def expect(condition: Any, message: str) -> None:
    """Fails the run, as PyTorch would, if `condition` on sizes or numbers is false at this point."""
    if not known(condition):
        current().checks.assert_number(condition, current().locate(message))


def expect_not_negative(count: Scalar, message: str) -> None:
    """Like `expect(count >= 0)`, but keeps `size - 1 >= 0`, which is dropped when sizes are assumed positive."""
    expect(count >= 0, message)
    if known(count >= 0) and not is_static(count):
        tracer, term = current(), expression(count)
        when_empty = tracer.shape_env.likely(term, dict.fromkeys(term.free_symbols, sympy.Integer(0)))
        if when_empty is not None and when_empty.is_negative:  # None where it divides by a size
            holds = tracer.sizes.compute(sympy.Ge(term, 0, evaluate=False))
            tracer.checks.assert_value(holds, tracer.locate(message))


def check(holds: Tensor, message: str) -> None:
    """Fails the run, as PyTorch would, unless every element of `holds` is true."""
    holds = holds.all()
    if not is_filled(holds, True):
        current().checks.assert_value(current().value(holds), current().locate(message))


def checked_index(index: Tensor, size: Size, *, negative: bool = False) -> Tensor:
    """`index` as int64, with PyTorch's bounds check. ONNX accepts negative indices, and CUDA kernels check nothing."""
    index = index.long()
    if constant_of(index) is None and stays_within(index, size):
        return index
    inside = ((index >= (-size if negative else 0)) & (index < size)).all()
    if is_filled(inside, True):
        return index
    tracer = current()
    message = "an index is out of range" + (f" for size {size}" if is_static(size) else "")
    return index + wrap(tracer.checks.zero_if(tracer.value(inside), tracer.locate(message)), [])


def is_filled(tensor: Tensor, number: float) -> bool:
    """Whether the tensor is a constant that holds only `number`."""
    constant = constant_of(tensor)
    with untraced():
        return constant is not None and bool((constant == number).all())


def made_by(tensor: Tensor) -> ir.Node | None:
    value = binding_of(tensor).content.value
    return None if value is None else value.producer()


def warn(code: str, detail: str) -> None:
    current().warnings.setdefault(code, detail)


def same_size(a: Size, b: Size) -> Size:
    """Requires two sizes to be equal, and returns whichever is better known."""
    require(a == b, current().locate("two sizes that must be equal differ"))
    return min(maybe_static(a), maybe_static(b), key=lambda size: (not is_static(size), hint(size) is None))  # type: ignore[no-any-return]


def broadcast(*shapes: Sequence[Size]) -> list[Size]:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            have = result[axis]
            if known(size == 1):
                continue
            if known(have == 1):
                result[axis] = size
            elif (_may_be_one(size, have) or _may_be_one(have, size)) and not known(size == have):
                result[axis] = _dynamic_broadcast(have, size)
            elif 1 in (hint(size), hint(have)) and hint(size) != hint(have):
                one, result[axis] = (size, have) if hint(size) == 1 else (have, size)
                assume(one == 1)
            else:
                result[axis] = same_size(have, size)
    return result


def _may_be_one(size: Size, other: Size) -> bool:
    """Whether `size` may be 1 and broadcast. Two run-time sizes are assumed equal unless something suggests a 1."""
    shape_env, term = current().shape_env, expression(size)
    if not shape_env.is_local(term):
        return False
    anywhere = shape_env.likely(term, dict.fromkeys(term.free_symbols, sympy.Integer(_ANY_SIZE)))
    return not shape_env.is_local(expression(other)) or term in shape_env.may_be_one or 1 in (likely(size), anywhere)


def _dynamic_broadcast(a: Size, b: Size) -> Size:
    """The broadcast of two sizes, at least one of which may be 1."""
    a, b = (a, b) if _may_be_one(a, b) else (b, a)
    fits = (a == 1) | (a == b)
    if not _may_be_one(b, a):
        require(fits, current().locate("two sizes cannot be broadcast"))
        return b
    require(fits | (b == 1), current().locate("two sizes cannot be broadcast"))
    size = number_of(op.Where(a == 1, b, a), int, natural=True, likely=max(likely(a) or 1, likely(b) or 1))
    current().shape_env.may_be_one.add(expression(size))
    return cast("Size", size)


def as_tensor(operand: Tensor | Scalar, dtype: torch.dtype) -> Tensor:
    if not isinstance(operand, Tensor):
        if isinstance(operand, SYMBOLIC):
            return aten.scalar_tensor(operand, dtype=dtype)  # type: ignore[no-any-return]
        exact = {float: torch.float64, complex: torch.complex128}.get(type(operand))
        operand = torch.tensor(operand, dtype=exact)  # then cast, so that 300 wraps for uint8 as in PyTorch
    return operand.to(dtype)


def promote(*operands: Tensor | Scalar, kind: Promotion = Promotion.DEFAULT) -> torch.dtype:
    """The dtype of PyTorch's result."""
    return elementwise_dtypes(*(operand for operand in operands if operand is not None), type_promotion_kind=kind)[1]


def pointwise(
    *names: str, operands: int = 1, to_float: bool = False, exact: bool = False
) -> Callable[[Function], Function]:
    """A rule for an element-wise operator. Its first `operands` arguments arrive as tensors of one dtype.

    Half-precision operands arrive as float32, as PyTorch computes them, unless the rule is `exact` in any precision.
    The result is rounded once, and a bool result stays bool.
    """
    kind = Promotion.INT_TO_FLOAT if to_float else Promotion.DEFAULT

    def decorate(function: Function) -> Function:
        @rule(*names)
        @functools.wraps(function)
        def promoted(*args: Any) -> Any:
            given = args[:operands]
            dtype = promote(*given, kind=kind)
            compute = torch.float32 if dtype in HALF_DTYPES and not exact else dtype
            tensors = [None if operand is None else as_tensor(operand, compute) for operand in given]
            shape = broadcast(*(tensor.shape for tensor in tensors if tensor is not None))
            result = function(*tensors, *args[operands:])
            if result is NotImplemented:
                return result
            result = wrap(result, shape) if isinstance(result, Value) else result.expand(shape)
            return result if result.dtype == torch.bool else result.to(dtype)

        return function

    return decorate


def widened(function: Function) -> Function:
    """Runs a rule on float32 in place of half-precision tensors, and rounds its results once."""

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        half = next((arg.dtype for arg in args if isinstance(arg, Tensor) and arg.dtype in HALF_DTYPES), None)
        if half is None:
            return function(*args)
        result = function(*tree_map(lambda a: a.float() if isinstance(a, Tensor) and a.dtype == half else a, args))
        return tree_map(lambda r: r.to(half) if isinstance(r, Tensor) and r.dtype == torch.float32 else r, result)

    return run  # type: ignore[return-value]


def primitive(function: Function) -> Function:
    """Makes the tape record a function that builds ONNX nodes as a single step. It needs a `derivative`."""

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        tape = current().tape
        return tape.record(run, list(args), lambda: function(*args)) if tape else function(*args)

    return run  # type: ignore[return-value]


def is_taped() -> bool:
    """Whether the rule's own calls will be differentiated. They must then be PyTorch operators or primitives."""
    return current().tape is not None


def per_axis(values: Sequence[Size] | Size, count: int) -> list[Size]:
    """A kernel size, stride or padding, which may be given once for all axes."""
    values = list(values) if isinstance(values, Sequence) else [values]
    return values * count if len(values) == 1 else values


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along axis `dim` of a tensor of that rank."""
    return vector.reshape(vector.shape[0], *[1] * (rank - dim % rank - 1))


def loop(
    count: Size, body: Callable[..., Sequence[Tensor]], *state: Tensor, until: Callable[..., Tensor] | None = None
) -> list[Tensor]:
    """An ONNX `Loop` of `state = body(index, *state)`, in which shapes stay the same.

    `until(*state)` ends it early. Any extra results of `body` are stacked over the iterations, and returned last.
    """
    tracer = current()
    build = tracer.builder
    initial = [tracer.value(tensor) for tensor in state]
    with tracer.checks.body():
        index, keep_going = build.placeholder(INT64, []), build.placeholder(ir.DataType.BOOL, [])
        carried = [build.placeholder(onnx_dtype(tensor.dtype), [None] * tensor.ndim) for tensor in state]
        results = body(wrap(index, []), *map(like, carried, state))
        outputs = [tracer.value(~until(*results[: len(state)])) if until else keep_going, *map(tracer.value, results)]
        outputs[0] = tracer.checks.after(tracer.checks.passed, outputs[0])
        graph = build.subgraph([index, keep_going, *carried], outputs)
    finals = build.node("Loop", [tracer.operand(count), True, *initial], {"body": graph}, len(results))
    for final, tensor in zip(finals, results, strict=True):
        final.dtype = onnx_dtype(tensor.dtype)
    shapes = [list(tensor.shape) for tensor in state] + [[count, *tensor.shape] for tensor in results[len(state) :]]
    return list(map(wrap, finals, shapes))
