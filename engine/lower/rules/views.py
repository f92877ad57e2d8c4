"""Operators whose result is a view of their argument, and their inverses, which apply a write to the parent."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from engine.lower.rules.helpers import (
    Size,
    Value,
    as_tensor,
    aten,
    broadcast,
    checked_index,
    expect_not_negative,
    inverse,
    is_static,
    known,
    like,
    likely,
    made_by,
    op,
    per_axis,
    primitive,
    require,
    rule,
    same_size,
    static,
    wrap,
)
from engine.lower.symbolic.sizes import maybe_static
from engine.lower.tracing.aliasing import binding_of
from engine.lower.tracing.in_place import rebind, refuse_if_outer
from engine.lower.tracing.loop_notes import ROWS, Rows
from engine.lower.tracing.tracer import current
from engine.torch_private import expression, hint

_TO_THE_END = 2**62
_RESHAPES = ("reshape", "squeeze", "squeeze.dim", "squeeze.dims", "unsqueeze")
_COPIES = ("alias", "detach", "contiguous", "lift_fresh", "resolve_conj", "resolve_neg")


@rule(*_COPIES)
def alias(x: Tensor, *_: Any) -> Tensor:
    return x


@rule("view", "_unsafe_view", fold=False)
def view(x: Tensor, shape: list[Size]) -> Tensor:
    return x.reshape(shape)


@rule("reshape")
def reshape(x: Tensor, shape: list[Size]) -> Tensor:
    count = math.prod(x.shape)
    if any(known(size == -1) for size in shape):
        rest = math.prod(size for size in shape if not known(size == -1))
        require(count % rest == 0, "a reshape does not divide evenly")
        shape = [count // rest if known(size == -1) else size for size in shape]
    elif len(shape) == x.ndim and sum(not known(a == b) for a, b in zip(shape, x.shape, strict=True)) == 1:
        shape = list(map(same_size, shape, x.shape))
    else:
        require(count == math.prod(shape), "a reshape changes the number of elements")
    if len(shape) == x.ndim and all(known(a == b) for a, b in zip(shape, x.shape, strict=True)):
        return x
    # A constant target, where 0 copies an axis and -1 takes the rest, lets ONNX Runtime fuse around the node.
    short = [
        size if is_static(size) else 0 if axis < x.ndim and known(size == x.shape[axis]) else -1
        for axis, size in enumerate(shape)
    ]
    if sum(known(size == -1) for size in short) <= 1 and hint(count) and hint(math.prod(shape)):
        return wrap(op.Reshape(x, short), shape)
    return wrap(op.Reshape(x, shape, allowzero=1), shape)


@rule("flatten.using_ints")
def flatten(x: Tensor, first: int, last: int) -> Tensor:
    first, last = first % max(x.ndim, 1), last % max(x.ndim, 1)
    return x.reshape(*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])


@rule("unsqueeze")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim %= x.ndim + 1
    return wrap(op.Unsqueeze(x, [dim]), [*x.shape[:dim], 1, *x.shape[dim:]])


@rule("squeeze", "squeeze.dim", "squeeze.dims")
def squeeze(x: Tensor, dims: list[int] | int | None = None) -> Tensor:
    dropped = []
    for axis in range(x.ndim):
        if dims is None or axis in [dim % x.ndim for dim in per_axis(dims, 1)]:
            is_one = current().shape_env.decided(expression(x.shape[axis] == 1))
            if is_one or (is_one is None and likely(x.shape[axis]) == 1):
                require(x.shape[axis] == 1, current().locate("the rank would change at another size than 1"))
                dropped.append(axis)
            else:
                require(x.shape[axis] != 1, current().locate("the rank would change at size 1"))
    return wrap(op.Squeeze(x, dropped), [n for axis, n in enumerate(x.shape) if axis not in dropped]) if dropped else x


@inverse(*_RESHAPES, *_COPIES, "view", "flatten.using_ints")
def unreshape(parent: Tensor, new: Tensor, *_: Any) -> Tensor:
    return new.reshape(parent.shape)


@rule("permute")
def permute(x: Tensor, dims: list[int]) -> Tensor:
    dims = [dim % x.ndim for dim in dims]
    shape = [x.shape[dim] for dim in dims]
    source: Tensor | Value | None = x
    if (earlier := made_by(x)) and earlier.op_type == "Transpose":
        source, dims = earlier.inputs[0], [earlier.attributes["perm"].as_ints()[dim] for dim in dims]
    if dims == sorted(dims):
        return wrap(source, shape) if isinstance(source, Value) else x
    return wrap(op.Transpose(source, perm=dims), shape)


@inverse("permute")
def unpermute(_: Tensor, new: Tensor, dims: list[int]) -> Tensor:
    return new.permute(sorted(range(new.ndim), key=lambda axis: dims[axis] % new.ndim))


@rule("t", "transpose.int")
def transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return x.permute(dims)


@inverse("t", "transpose.int")
def untranspose(_: Tensor, new: Tensor, first: int = 0, second: int = -1) -> Tensor:
    return new.transpose(first, second)


@rule("expand")
def expand(x: Tensor, sizes: list[Size], _implicit: bool) -> Tensor:
    own = [1] * (len(sizes) - x.ndim) + list(x.shape)
    target = [1 if known(size == -1) or known(size == have) else size for size, have in zip(sizes, own, strict=True)]
    shape = broadcast(own, target)
    if len(sizes) == x.ndim and all(known(a == b) for a, b in zip(shape, own, strict=True)):
        return x
    return wrap(op.Expand(x, target), shape)


def bounds(size: Size, start: Size | None, end: Size | None) -> tuple[Size, Size]:
    """Clamps a slice's bounds as Python does, without fixing a dynamic axis."""

    def clamp(index: Size) -> Size:
        if is_static(index) and index >= _TO_THE_END:
            return size
        is_size = hint(index) is not None and all(symbol.is_positive for symbol in expression(index).free_symbols)
        if not is_size and not known(index >= 0) and not known(index < 0):
            return torch.sym_max(0, torch.sym_min(size, torch.sym_ite(index < 0, index + size, index + 0 * size)))  # type: ignore[no-any-return]
        if not known(index >= 0) and (known(index < 0) or hint(index) < 0):
            require(index < 0, current().locate("a slice counts from the end"))
            return index + size if known(index + size >= 0) else torch.sym_max(0, index + size)
        require(index >= 0, current().locate("a slice counts from the start"))
        if is_static(size) and not is_static(index) and hint(index <= size):
            # Typically a position table sliced to the input's length, where a longer input would fail later anyway.
            require(index <= size, current().locate(f"a slice takes from {size} entries"))
            return index
        return index if known(index <= size) else torch.sym_min(size, index)

    first, last = 0 if start is None else maybe_static(clamp(start)), size if end is None else maybe_static(clamp(end))
    return first, last if known(last >= first) or expression(last) == expression(size) else torch.sym_max(first, last)


def _noted(result: Tensor, dim: int, start: Size, stop: Size | None) -> Tensor:
    """Notes on the result's node which rows it reads or writes."""
    if node := made_by(result):
        node.meta[ROWS] = Rows(dim, expression(start), None if stop is None else expression(stop))
    return result


@rule("slice.Tensor")
def slice_(x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    size = x.shape[dim]
    first, last = bounds(size, start, end)
    if known(first == 0) and known(last == size) and known(step == 1):
        return x
    shape = list(x.shape)
    shape[dim] = (last - first + step - 1) // step
    # ONNX Runtime reads an end of 2**31 - 1 or 2**63 - 1 as "the end", and clamps the rest as Python does.
    inputs = [[0 if start is None else start], [2**63 - 1 if end is None else end], [dim]]
    if not known(step == 1):
        return wrap(op.Slice(x, *inputs, [step]), shape)
    return _noted(wrap(op.Slice(x, *inputs), shape), dim % x.ndim, 0 if start is None else start, end)


@inverse("slice.Tensor")
def unslice(parent: Tensor, new: Tensor, *where: Any) -> Tensor:
    return parent.slice_scatter(new, *where)


@rule("slice_scatter")
def slice_scatter(x: Tensor, new: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    new = new.to(x.dtype)
    first, last = bounds(x.shape[dim], start, end)
    if not known(step == 1):
        return x.index_copy(dim, torch.arange(new.shape[dim]) * step + first, new)
    if known(first == 0) and known(last == x.shape[dim]):
        return new
    before = [] if known(first == 0) else [op.Slice(x, [0], [first], [dim])]
    after = [] if known(last == x.shape[dim]) else [op.Slice(x, [last], [2**63 - 1], [dim])]
    result = like(op.Concat(*before, new, *after, axis=dim), x)
    return _noted(result, dim % x.ndim, start if before and start is not None else 0, end)


@primitive
def take_range(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    """`narrow`, for a range that is known to fit."""
    if known(start == 0) and known(length == x.shape[dim]):
        return x
    shape = list(x.shape)
    shape[dim] = length
    return wrap(op.Slice(x, [start], [start + length], [dim]), shape)


@rule("narrow")
def narrow(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    start = start + x.shape[dim] if hint(start < 0) else start
    require(start >= 0, current().locate("a range must fit its axis"))
    require(start + length <= x.shape[dim], current().locate("a range must fit its axis"))
    expect_not_negative(length, "a length is negative")
    if known(start + length <= x.shape[dim]):
        expect_not_negative(x.shape[dim] - start - length, "a range must fit its axis")
    return take_range(x, dim, start, length)


@inverse("narrow")
def unnarrow(parent: Tensor, new: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    start = start + parent.shape[dim] if hint(start < 0) else start
    return parent.slice_scatter(new, dim, start, start + length)


@rule("select.int")
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    dim %= x.ndim
    position = (
        index if hint(index) is not None else checked_index(as_tensor(index, torch.int64), x.shape[dim], negative=True)
    )
    return _noted(wrap(op.Gather(x, position, axis=dim), [*x.shape[:dim], *x.shape[dim + 1 :]]), dim, index, index + 1)


@inverse("select.int")
@rule("select_scatter")
def select_scatter(x: Tensor, new: Tensor, dim: int, index: Size) -> Tensor:
    dim %= x.ndim
    indices = [*[None] * dim, as_tensor(index, torch.int64).reshape(1)]
    return _noted(aten.index_put(x, indices, new.to(x.dtype).unsqueeze(dim)), dim, index, index + 1)


@rule("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(x: Tensor, sizes: list[Size], dim: int) -> list[Tensor]:
    dim %= x.ndim
    require(sum(sizes) == x.shape[dim], "the sizes of a split must add up to its axis")
    if len(sizes) == 1:
        return [x]
    parts = op.node("Split", len(sizes), x, sizes, axis=dim)
    return [wrap(part, [*x.shape[:dim], size, *x.shape[dim + 1 :]]) for part, size in zip(parts, sizes, strict=True)]


@rule("split.Tensor", "unsafe_split.Tensor")
def split(x: Tensor, size: Size, dim: int) -> list[Tensor]:
    total = x.shape[dim]
    if known(total == 0):
        return [x]
    count = static((total + size - 1) // size)
    return split_with_sizes(x, [size] * (count - 1) + [total - size * (count - 1)], dim)


@rule("chunk", "unsafe_chunk")
def chunk(x: Tensor, chunks: int, dim: int) -> list[Tensor]:
    if known(x.shape[dim] == 0):
        return [x] * chunks
    return split(x, (x.shape[dim] + chunks - 1) // chunks, dim)


@rule("unbind.int")
def unbind(x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(static(x.shape[dim]))]


@rule("diagonal")
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    x = x.movedim((first, second), (-2, -1))
    rows, columns = x.shape[-2:]
    length = torch.sym_max(0, torch.sym_min(rows + min(offset, 0), columns - max(offset, 0)))
    positions = torch.arange(length) * (columns + 1) + (offset if offset >= 0 else -offset * columns)
    return take(x.flatten(-2), -1, positions)


@rule("unfold")
def unfold(x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    if x.ndim == 0:
        return x.reshape(1)[:size]
    dim %= x.ndim
    require(size <= x.shape[dim], current().locate("a window must fit its axis"))
    starts = torch.arange((x.shape[dim] - size) // step + 1) * step
    return take(x, dim, starts[:, None] + torch.arange(size)).movedim(dim + 1, -1)


@primitive
def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`x` at positions of any shape along one axis. The positions are known to be in range."""
    dim %= x.ndim
    return wrap(op.Gather(x, index, axis=dim), [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]])


@rule("as_strided", fold=False)
def as_strided(x: Tensor, shape: list[Size], strides: list[Size], offset: Size | None) -> Tensor:
    storage = x
    if (
        len(current().calls) == 1
    ):  # the model's own call indexes real storage; a decomposition assumes `x` is contiguous
        binding = binding_of(x)
        layout = binding.root.example_layout()
        storage = binding.root.tensor.permute(sorted(range(layout.ndim), key=lambda axis: -layout.stride()[axis]))
        if offset is None and binding.view:
            static(math.prod(storage.shape))
            offset = int(binding.example_layout().storage_offset())
    positions = as_tensor(offset or 0, torch.int64)
    for size, stride in zip(shape, strides, strict=True):
        positions = positions.unsqueeze(-1) + torch.arange(size) * stride
    return take(storage.reshape(-1), 0, checked_index(positions, math.prod(storage.shape)))


@rule("resize_", fold=False)
def resize_(x: Tensor, shape: list[Size], _format: Any) -> Tensor:
    refuse_if_outer(current(), x)
    count, flat = math.prod(shape), x.reshape(-1)
    if not known(count == flat.shape[0]):
        flat = take_range(torch.cat([flat, flat.new_zeros(count)]), 0, 0, count)
    return rebind(x, flat.reshape(shape).clone())
