"""Kernels: the loops that write lazy tensors into buffers. Each becomes one C++ function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from engine.codegen.ir.expressions import Buffer, Expression, Load, Role, literal, parts, value_of
from engine.codegen.ir.indices import Atom, Index, Linear, counter, flatten
from engine.codegen.ir.tensors import LazyTensor, Rows, in_buffer, transpose
from engine.codegen.refusals import NoCppFormError

SLACK = 8
"""Spare elements after a product's right matrix and result, since the last SIMD vector may overrun them."""


class Fold(NamedTuple):
    """Reduces a value over `loops`. `combine` is the operator's template."""

    loops: list[Atom]
    combine: str
    start: Expression


@dataclass(frozen=True)
class Assignment:
    """With no `target`, the value is a condition that the inputs must meet."""

    loops: list[Atom]
    target: Load | None
    value: Expression
    fold: Fold | None = None

    @property
    def expressions(self) -> list[Expression]:
        return [self.value, *([self.target] if self.target else [])]


@dataclass(frozen=True)
class Product:
    """A matrix product. Element (m, k) of the left matrix is at `left` + `row` (of m) + `column` (of k)."""

    loops: list[Atom]
    target: Load
    sizes: tuple[int, int, int]
    left: Load
    row: Linear
    column: Linear
    right: Load

    @property
    def expressions(self) -> list[Expression]:
        return [self.left, self.row, self.column, self.right, self.target]


@dataclass(eq=False)
class Kernel:
    ops: tuple[str, ...]
    statements: Sequence[Assignment | Product]
    per_row: bool
    accumulates: bool = False
    """Whether it adds each row to a total, which is ready only after the last row."""

    @property
    def target(self) -> Buffer | None:
        target = self.statements[0].target
        return target.buffer if target else None

    @cached_property
    def expressions(self) -> list[Expression]:
        return parts(*(expression for statement in self.statements for expression in statement.expressions))

    @cached_property
    def sources(self) -> list[Buffer]:
        buffers = dict.fromkeys(part.buffer for part in self.expressions if isinstance(part, Load))
        return [buffer for buffer in buffers if buffer is not self.target]


@dataclass
class Recording:
    op: str = ""
    """The operator whose rule is running. It is a key of RULES, so it is safe to print in a C++ comment."""
    kernels: list[Kernel] = field(default_factory=list)
    stored: dict[LazyTensor, LazyTensor] = field(default_factory=dict)


_RECORDING: ContextVar[Recording] = ContextVar("recording")


@contextmanager
def recording() -> Iterator[Recording]:
    token = _RECORDING.set(Recording())
    try:
        yield _RECORDING.get()
    finally:
        _RECORDING.reset(token)


def pending_after(*tensors: LazyTensor) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, [*(op for x in tensors for op in x.pending), _RECORDING.get().op])))


def emit(
    statements: Sequence[Assignment | Product],
    sources: Sequence[LazyTensor],
    *,
    per_row: bool,
    accumulates: bool = False,
) -> None:
    if statements := [each for each in statements if all(loop.high >= 0 for loop in each.loops)]:
        _RECORDING.get().kernels.append(Kernel(pending_after(*sources), statements, per_row, accumulates))


def loops_over(shape: Sequence[int]) -> tuple[list[Atom], Index]:
    loops = [counter(f"i{axis}", size) for axis, size in enumerate(shape)]
    return loops, tuple(map(Linear.of, loops))


def memory_order(x: LazyTensor) -> list[int]:
    """The axes of `x` by their stride in the data that it reads, largest first. Such loops read sequentially."""
    loops, index = loops_over(x.shape)
    loads = [part for part in parts(x.at(index)) if isinstance(part, Load) and part.buffer.role != Role.WEIGHT]
    strides = [[abs(each.index.factor(loop)) for loop in loops] for each in loads]
    wide = [axis for axis in range(x.rank) if x.shape[axis] > 1]
    for stride in strides:
        if all(stride[axis] for axis in wide):
            return sorted(range(x.rank), key=lambda axis: -stride[axis] if axis in wide else -x.size - max(stride))
    return list(range(x.rank))


class Layout:
    """A new scratch buffer with the dtype of `like`, whose axes are stored in `order`."""

    def __init__(self, like: LazyTensor, shape: Sequence[int], order: Sequence[int], slack: int = 0) -> None:
        self._order, self._shape = order, [shape[axis] for axis in order]
        self.buffer = Buffer(Role.SCRATCH, like.dtype, slack)
        inner = in_buffer(self.buffer, self._shape)
        self.buffer.size += inner.size
        self._tensor = transpose(inner, [order.index(axis) for axis in range(len(order))])

    def tensor(self, rows: Rows | None) -> LazyTensor:
        return self._tensor.with_rows(rows)

    def assign(self, loops: list[Atom], index: Index, value: Expression, fold: Fold | None = None) -> Assignment:
        target = Load(self.buffer, flatten([index[axis] for axis in self._order], self._shape))
        return Assignment([loops[axis] for axis in self._order], target, value, fold)

    def copy(self, x: LazyTensor, places: dict[int, range] | None = None) -> Assignment:
        """The statement that copies `x` into the buffer. `places` gives the target positions along some axes."""
        loops, index = loops_over(x.shape)
        spans = [(places or {}).get(axis, range(0)) for axis in range(x.rank)]
        target = tuple(part * span.step + span.start for part, span in zip(index, spans, strict=True))
        return self.assign(loops, target, x.at(index))


def store(x: LazyTensor, order: Sequence[int] | None = None) -> LazyTensor:
    layout = Layout(x, x.shape, memory_order(x) if order is None else order)
    emit([layout.copy(x)], [x], per_row=x.rows is not None)
    return layout.tensor(x.rows)


def stored(x: LazyTensor) -> LazyTensor:
    """`x` in a form that is cheap to read more than once."""
    if not x.pending:
        return x
    done = _RECORDING.get().stored
    if x not in done:
        done[x] = store(x)
    return done[x]


def contiguous(x: LazyTensor) -> Buffer:
    """A buffer that holds `x` in row-major order: its own if that does, and otherwise a copy."""
    index = loops_over(x.shape)[1]
    element = x.at(index)
    if isinstance(element, Load) and not (element.index - flatten(index, x.shape)).terms and not element.index.offset:
        return element.buffer
    layout = Layout(x, x.shape, range(x.rank))
    emit([layout.copy(x)], [x], per_row=x.rows is not None)
    return layout.buffer


def assemble(
    shape: Sequence[int], pieces: Sequence[tuple[LazyTensor, dict[int, range]]], order: Sequence[int] | None = None
) -> LazyTensor:
    """Writes the pieces into one buffer, in order. The last piece decides the batch axis and the memory order."""
    last = pieces[-1][0]
    layout = Layout(last, shape, memory_order(last) if order is None else order)
    emit([layout.copy(*piece) for piece in pieces], [x for x, _ in pieces], per_row=last.rows is not None)
    return layout.tensor(last.rows)


def require(holds: LazyTensor, failure: str) -> None:
    """Makes `infer` fail unless every element is true. If one is known to be false, raises with `failure`."""
    loops, index = loops_over(holds.shape)
    condition = holds.at(index) if holds.size else literal(True, holds.dtype)
    if value_of(condition) is None:
        emit([Assignment(loops, None, condition)], [holds], per_row=holds.rows is not None)
    elif not value_of(condition):
        raise NoCppFormError(failure)
