"""Intercepts each PyTorch operator call and turns it into ONNX nodes.

The tensors here are fake: they have a dtype, a symbolic shape and a `Binding` that records their data. A call is
converted by the first of these that applies: constant folding, a registered rule, PyTorch's decomposition.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.graph.builder import Builder, dtype_of
from engine.graph.describe import SOURCE_MODULE, SOURCE_OP
from engine.importer.interpreter import operators
from engine.importer.interpreter.builtins import SYMBOLIC
from engine.importer.interpreter.interpreter import Origin, UnsupportedError
from engine.lower.symbolic.runtime_asserts import RuntimeAsserts
from engine.lower.symbolic.shape_env import ScopedShapeEnv
from engine.lower.symbolic.sizes import Size, Sizes, maybe_static
from engine.lower.tracing import in_place
from engine.lower.tracing.aliasing import Binding, TensorData, attach, binding_of, inherit_layout, link_views
from engine.lower.tracing.quantised import Quantised, is_quantised
from engine.lower.tracing.registry import COMPLEX_RULES, QUANTISED_RULES, RULES, Rule
from engine.lower.tracing.side_effects import MutationTracker
from engine.lower.tracing.tape import Tape
from engine.lower.tracing.tensor_scalars import compute_number
from engine.tensors.torch_arrays import onnx_dtype, to_array, torch_dtype
from engine.torch_private import (
    FakeTensor,
    FakeTensorMode,
    Op,
    TorchDispatchMode,
    decomposition_table,
    enable_python_dispatcher,
    expression,
    hint,
    is_composite,
    size_oblivious,
    tree_leaves,
    tree_map,
    untraced,
)

_CURRENT: ContextVar[Tracer] = ContextVar("tracer")
_FOLD_LIMIT = 1 << 16
"""Folding may not make a constant larger than both this many elements and its operands."""
_METADATA_QUERIES = frozenset(
    ("prim::device", "prim::layout", *(f"aten::sym_{name}" for name in ("size", "stride", "numel", "storage_offset")))
)


def current() -> Tracer:
    return _CURRENT.get()


class Tracer(TorchDispatchMode):
    def __init__(self, builder: Builder, exact_sigmoid: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.builder, self.exact_sigmoid = builder, exact_sigmoid
        self.sizes = Sizes(builder)
        self.shape_env = ScopedShapeEnv()
        self.mutations = MutationTracker()
        self.checks = RuntimeAsserts(self.builder, self.sizes, self.shape_env)
        self.shapes: dict[ir.Value, Sequence[Size]] = {}
        self.calls: list[Op] = []
        """The operators being converted, outermost first."""
        self.origin: Origin | None = None
        self.tape: Tape | None = None
        self.warnings: dict[str, str] = {}
        self._metas: dict[tuple[Any, ...], Tensor] = {}
        self._fake_mode = FakeTensorMode(shape_env=self.shape_env, allow_fallback_kernels=False)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            # In inference mode, composite operators such as `linear` arrive whole.
            with torch.inference_mode(), size_oblivious(), self:
                yield
        finally:
            _CURRENT.reset(token)

    @contextmanager
    def taping(self, tape: Tape | None) -> Iterator[None]:
        outer, self.tape = self.tape, tape
        try:
            yield
        finally:
            self.tape = outer

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operators.base_name(func) in _METADATA_QUERIES:
            return func(*args, **(kwargs or {}))
        with self:
            return self.apply(func, operators.bind(func, args, kwargs or {}))

    def set_origin(self, origin: Origin | None) -> None:
        """Attributes the following nodes and error messages to this operator call of the model."""
        if origin:
            self.origin, self.builder.metadata = origin, {SOURCE_OP: origin.op, SOURCE_MODULE: origin.module}

    def locate(self, message: str) -> str:
        return f"{message}, at {self.origin}" if self.origin else message

    # Making tensors

    def make(self, shape: Sequence[Size], dtype: torch.dtype, content: TensorData) -> Tensor:
        sizes = (expression(size) if isinstance(size, torch.SymInt) else size for size in shape)
        key = (dtype, torch.is_inference_mode_enabled(), *sizes)  # autograd takes no tensor made in inference mode
        with untraced():
            if key not in self._metas:  # symbolic strides are slow to compute
                with self.shape_env.suppress_guards():  # the rule knows that its sizes are not negative
                    self._metas[key] = torch.empty([maybe_static(size) for size in shape], dtype=dtype, device="meta")
            tensor = FakeTensor(self._fake_mode, self._metas[key], operators.CPU)
        return attach(tensor, Binding(tensor, content))

    def wrap(self, value: ir.Value, shape: Sequence[Size]) -> Tensor:
        for axis, size in enumerate(shape):
            if isinstance(size, torch.SymInt):
                self.sizes.bind(size, value, axis)
        self.shapes.setdefault(value, shape)
        return self.make(shape, torch_dtype(dtype_of(value)), TensorData(value))

    def lift(self, real: Tensor, name: str | None = None) -> Tensor:
        """A real tensor as a traced constant."""
        if real.layout != torch.strided:
            raise UnsupportedError(f"{real.layout} tensors are not converted")
        with untraced():
            constant = real.detach().resolve_conj().resolve_neg()
        dtype = torch.float32 if real.is_quantized else real.dtype
        return self.make(real.shape, dtype, TensorData(constant=constant, name=name))

    def copy(self, tensor: Tensor) -> Tensor:
        """A tensor with the same data that does not alias `tensor`. No node is added."""
        return self.make(tensor.shape, tensor.dtype, in_place.read(self, binding_of(tensor)))

    # Reading tensors

    def value(self, tensor: Tensor) -> ir.Value:
        content = in_place.read(self, binding_of(tensor if isinstance(tensor, FakeTensor) else self.lift(tensor)))
        if self.tape:
            self.tape.check_read(content)
        if isinstance(content, Quantised):
            if self.calls:  # a rule for quantised tensors takes their steps instead
                raise UnsupportedError("on a quantised tensor")
            self.warnings["result_dequantised"] = "The model returns a quantised tensor, which is given as float32."
            return self.builder.Mul(self.value(content.steps), content.grid.scale)
        if content.value is None:
            if tensor.dtype.is_complex:
                raise UnsupportedError("on complex numbers")
            if content.constant is None:
                return self.builder.cast(self.sizes.scalar(content.number), onnx_dtype(tensor.dtype))
            with untraced():
                content.value = self.builder.constant(to_array(content.constant), name=content.name)
        return content.value

    def operand(self, operand: Any) -> Any:
        """Converts a tensor, number or list of sizes to a node input that the builder accepts."""
        operand = maybe_static(operand)
        if isinstance(operand, Tensor):
            return self.value(operand)
        if isinstance(operand, SYMBOLIC):
            return self.sizes.scalar(operand)
        if isinstance(operand, list | tuple):
            numbers = [maybe_static(number) for number in operand]
            return self.sizes.vector(numbers) if any(isinstance(n, SYMBOLIC) for n in numbers) else numbers
        return operand

    def predict(self, op: Op, args: Sequence[Any]) -> Any:
        """PyTorch's shapes and dtypes for a call, as fake tensors without data."""
        with untraced(), self._fake_mode, enable_python_dispatcher(), self.shape_env.ignore_fresh_unbacked_symbols():
            return operators.invoke(op, args)

    # Converting a call

    def apply(self, op: Op, args: list[Any]) -> Any:
        reshaped = args[:1] if torch.Tag.inplace_view in op.tags else []  # its identity must be preserved
        args = [list(map(self._prepare, a)) if isinstance(a, list | tuple) else self._prepare(a) for a in args]
        args[: len(reshaped)] = reshaped
        with self.calling(op):
            if any(parameter.written for parameter in operators.parameters(op)) and op not in RULES:
                if operators.functional_form(op) is None:
                    return self._decompose(op, args)
                return in_place.apply_in_place(self, op, args)
            if self.tape and _is_one_step(op, args):
                return self.tape.record(op, args, lambda: self.convert(op, args))
            return self.convert(op, args)

    @contextmanager
    def calling(self, op: Op) -> Iterator[None]:
        if self.calls.count(op) > 8:  # rules and decompositions that keep calling each other
            raise UnsupportedError
        self.calls.append(op)
        try:
            yield
        finally:
            self.calls.pop()

    def _prepare(self, arg: Any) -> Any:
        if isinstance(arg, FakeTensor):
            in_place.read(self, binding_of(arg))
            if any(isinstance(size, torch.SymInt) and isinstance(maybe_static(size), int) for size in arg.shape):
                return self._alias(arg, arg.shape)
            return arg
        return self.lift(arg) if isinstance(arg, Tensor) else maybe_static(arg)

    def _alias(self, tensor: Tensor, shape: Sequence[Size]) -> Tensor:
        """The same tensor, with any sizes that have become constant as plain numbers."""
        return attach(self.make(shape, tensor.dtype, TensorData()), binding_of(tensor))

    def convert(self, op: Op, args: list[Any]) -> Any:
        """Converts a call to an operator that either has a rule or writes to no argument."""
        leaves = [leaf for arg in args for leaf in (arg if isinstance(arg, list) else [arg])]
        rule = (QUANTISED_RULES if any(map(is_quantised, leaves)) else RULES).get(op)
        # Only its decomposition tells whether `to` gives a copy or the tensor itself.
        folds = rule.fold if rule else operators.base_name(op) != "aten::to"
        result = self._fold(op, args, leaves) if folds else NotImplemented
        if result is NotImplemented and (number := compute_number(op, args)) is not None:
            return self.make([], number[1], TensorData(number=number[0]))
        if result is NotImplemented:
            result = self._apply_rule(COMPLEX_RULES.get(op) if any(map(_is_complex, leaves)) else rule, op, args)
        if result is NotImplemented:
            result = self._decompose(op, args)
            if is_composite(op) or operators.is_view(op):
                return result  # the calls of the decomposition have already set up any aliasing
        if any(parameter.written for parameter in operators.parameters(op)):
            return result

        result = tree_map(lambda leaf: self.copy(leaf) if isinstance(leaf, Tensor) else leaf, result)
        if operators.is_view(op):
            several = not isinstance(result, Tensor)
            link_views(op, args, list(result) if several else [result], several)
        elif isinstance(result, Tensor) and torch.Tag.pointwise in op.tags and torch.contiguous_format not in args[1:2]:
            inherit_layout(result, args)
        return result

    def _fold(self, op: Op, args: list[Any], leaves: list[Any]) -> Any:
        contents = [binding_of(leaf).content for leaf in leaves if isinstance(leaf, Tensor)]
        constants = [content.constant for content in contents if content.constant is not None]
        if operators.is_random(op) or len(constants) < len(contents) or any(isinstance(x, SYMBOLIC) for x in leaves):
            return NotImplemented
        real = tree_map(lambda arg: binding_of(arg).content.constant if isinstance(arg, Tensor) else arg, args)
        with untraced():
            result = operators.invoke(op, real)
        size = sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        if size > max(_FOLD_LIMIT, sum(constant.numel() for constant in constants)):
            return NotImplemented
        name = next((content.name for content in contents if content.name), None)
        name = name and f"{name}.{operators.base_name(op).partition('::')[2]}"
        return tree_map(lambda leaf: self.lift(leaf, name) if isinstance(leaf, Tensor) else leaf, result)

    def _apply_rule(self, rule: Rule | None, op: Op, args: list[Any]) -> Any:
        result = rule.function(*args) if rule else NotImplemented
        if isinstance(result, ir.Value):
            return self._wrap_result(result, self.predict(op, args))
        if isinstance(result, list | tuple) and any(isinstance(item, ir.Value) for item in result):
            return tuple(map(self._wrap_result, result, self.predict(op, args)))
        return result

    def _wrap_result(self, value: ir.Value | Tensor, expected: Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return self.wrap(self.builder.cast(value, onnx_dtype(expected.dtype)), expected.shape)

    def _decompose(self, op: Op, args: list[Any]) -> Any:
        ways = [op.decompose] if is_composite(op) else []
        ways += [way for way in (decomposition_table.get(op), getattr(op, "impl_aten", None)) if way]
        failures: list[Exception] = []
        for way in ways:
            try:
                with enable_python_dispatcher():
                    result = operators.invoke(op, args, way)
            except (RuntimeError, TypeError, UnsupportedError) as error:
                failures.append(error)
            else:
                if result is not NotImplemented:
                    return result
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if any("symbolic sizes" in str(error) for error in failures) and all(hint(math.prod(t.shape)) for t in tensors):
            # This C++ kernel needs static sizes. `int` fixes the dynamic axes, which the conversion then reports.
            fixed = tree_map(lambda a: self._alias(a, list(map(int, a.shape))) if isinstance(a, Tensor) else a, args)
            return operators.invoke(op, fixed, op.decompose)
        if any(map(is_quantised, tensors)):
            raise UnsupportedError("on a quantised tensor; dequantise it first")
        if failures:
            raise failures[0]
        raise UnsupportedError("on complex numbers" if op in RULES and any(map(_is_complex, tensors)) else "")


def _is_one_step(op: Op, args: list[Any]) -> bool:
    """Whether the tape records the call as one step, rather than its views, writes or calls on complex parts."""
    if any(parameter.written for parameter in operators.parameters(op)) or any(map(_is_complex, tree_leaves(args))):
        return False
    if op in RULES:
        return not RULES[op].tape_parts
    return not (is_composite(op) or operators.is_view(op))


def _is_complex(leaf: Any) -> bool:
    dtype = leaf.dtype if isinstance(leaf, Tensor) else leaf
    return isinstance(leaf, complex) or (isinstance(dtype, torch.dtype) and dtype.is_complex)
