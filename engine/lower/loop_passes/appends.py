"""Makes appending to a list in a loop linear. ONNX Runtime copies a sequence's whole index for each item added.

One item of one shape in each iteration becomes a scan output. Other items are collected in a short sequence, which is
joined into one tensor whenever it is full.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import onnx_ir as ir

from engine.lower.loop_passes.editing import (
    Loop,
    appended,
    empty_sequence,
    joined,
    operand,
    unless_zero,
)
from engine.lower.tracing.loop_notes import ONE_SHAPE
from engine.passes.nodes import subgraphs
from engine.torch_private import expression

_CHUNK_ITEMS = 128
_NEW_LISTS = ("SequenceEmpty", "SequenceConstruct")


class Chunking(NamedTuple):
    axis: int | None
    """The axis along which the items will be concatenated, or None if they have one shape and so can be stacked."""
    kept: int = 0
    """How many of the last items the loop reads."""


def collect_by_scanning(loop: Loop) -> None:
    for entering in loop.carried:
        first, insert = loop.start(entering).producer(), loop.leaving(entering).producer()
        if not first or first.op_type not in _NEW_LISTS or not insert:
            continue
        is_private = loop.uses(entering) == [(insert, 0)] and not loop.uses(insert.outputs[0])
        if not is_private or not _is_append(insert):
            continue
        item = operand(insert, 1)
        if (
            ONE_SHAPE in entering.meta
            or _has_invariant_shape(loop, item)
            or _is_stacked(loop.final(entering), loop.node.graph)
        ):
            _scan(loop, entering, item, first.inputs)


def _scan(loop: Loop, entering: ir.Value, item: ir.Value, earlier: Sequence[ir.Value | None]) -> None:
    build, kind = loop.build, entering.type
    assert kind is not None
    loop.scan(item)
    stacked = loop.node.outputs[-1]
    for node in loop.final(entering).consumers() if not earlier and item in loop.shapes else ():
        if node.op_type == "ConcatFromSequence" and node.graph is not None:
            with loop.before(node):
                result = _rearranged(loop, stacked, len(loop.shapes[item]), node)
            loop.replace(node.outputs[0], result)
            node.graph.remove(node, safe=True)
    with loop.after(loop.node):
        sequence = build.typed(kind, "SplitToSequence", stacked, keepdims=0)
        for index, value in enumerate(earlier):
            sequence = build.typed(kind, "SequenceInsert", sequence, value, index)
    loop.drop(entering, sequence)
    loop.prune()


def _rearranged(loop: Loop, stacked: ir.Value, rank: int, join: ir.Node) -> ir.Value:
    """What `join` would make of the rows of `stacked`, without a sequence in between."""
    build, axis = loop.build, join.attributes["axis"].as_int()
    moved = build.Transpose(stacked, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank + 1)])
    if join.attributes.get_int("new_axis"):
        return moved
    merged = build.Mul(build.Shape(moved, start=axis, end=axis + 1), build.Shape(moved, start=axis + 1, end=axis + 2))
    shape = build.Concat(build.Shape(moved, end=axis), merged, build.Shape(moved, start=axis + 2), axis=0)
    return build.Reshape(moved, shape, allowzero=1)


def find_appends(loop: Loop) -> dict[ir.Value, Chunking]:
    """The lists whose items can be joined early: the loop appends to them, and reads at most their last few items."""
    found: dict[ir.Value, Chunking] = {}
    for entering in loop.carried:
        versions = loop.versions(entering, before_append) if isinstance(entering.type, ir.SequenceType) else []
        uses = [use for version in versions for use in loop.uses(version)]
        others = [node for node, at in uses if node.outputs[at - 2 if node.op_type == "Loop" else 0] not in versions]
        grows = any(_is_append(node) and not _is_copy(node) for node, _ in uses)
        if not grows or (kept := max(map(_items_needed, others), default=0)) > _CHUNK_ITEMS // 2:
            continue
        first = loop.start(entering).producer()
        # A list that an enclosing loop carries is left to that loop.
        is_own = loop.node.graph is loop.build.graph or (first is not None and first.op_type in _NEW_LISTS)
        axes = {None} if is_own and ONE_SHAPE in entering.meta else set(_joining_axes(loop.final(entering)))
        if len(axes) == 1 and NotImplemented not in axes and (axes == {None} or not kept):
            found[entering] = Chunking(axes.pop(), kept)
    return found


def _items_needed(read: ir.Node) -> int:
    """How many of a list's last items the node needs."""
    index = read.inputs[1].const_value if read.op_type == "SequenceAt" and read.inputs[1] else None
    return -int(index.numpy()) if index is not None and index.numpy() < 0 else sys.maxsize


def append_in_chunks(loop: Loop, lists: Mapping[ir.Value, Chunking]) -> None:
    if not lists:
        return
    build, outer = loop.build, loop.split()
    for entering, chunking in lists.items():
        _flush(loop, outer, entering, chunking)

    def is_full() -> ir.Value:
        length = reduce(build.Add, (build.SequenceLength(loop.leaving(entering)) for entering in lists))
        return build.GreaterOrEqual(length, _CHUNK_ITEMS * len(lists))

    loop.pause(is_full)


def _flush(loop: Loop, outer: Loop, entering: ir.Value, chunking: Chunking) -> None:
    """Makes `outer` move the items to a list of chunks at each pause, and give the whole list in the end."""
    build, kind, position = loop.build, entering.type, loop.carried.index(entering)
    recent, chunks, axis = loop.final(entering), outer.placeholder(entering, None), chunking.axis
    assert kind is not None
    with outer.before(outer.node):
        none = empty_sequence(build, entering)

    def items(*, staying: bool) -> ir.Value:
        whole = joined(build, recent, axis or 0, new_axis=axis is None)
        if not chunking.kept:
            return whole
        cut = build.Where(outer.body.outputs[0], [-chunking.kept], [sys.maxsize])  # none stays after the last pause
        return build.Slice(whole, cut, [sys.maxsize]) if staying else build.Slice(whole, [0], cut)

    def unstacked(rows: ir.Value) -> ir.Value:
        return build.typed(kind, "SplitToSequence", rows, keepdims=0)

    with outer.ending(outer.body):
        count, rest = build.SequenceLength(recent), empty_sequence(build, entering)
        longer = unless_zero(build, count, lambda: appended(build, chunks, items(staying=False)), chunks)
        if chunking.kept:
            rest = unless_zero(build, count, lambda: unstacked(items(staying=True)), rest)
    outer.body.outputs[position + 1] = rest
    outer.carry(none, chunks, longer)
    final = collected = outer.final(chunks)
    if axis is None:
        with outer.after(outer.node):
            final = unless_zero(
                build, build.SequenceLength(final), lambda: unstacked(joined(build, collected, 0)), none
            )
    loop.replace(unused := outer.node.outputs[position], final)
    unused.name = build.new_name("unused")


def _is_append(node: ir.Node) -> bool:
    return node.op_type == "SequenceInsert" and len(node.inputs) == 2


def _is_copy(node: ir.Node) -> bool:
    """Whether it is half of `Builder.fresh_copy`, which appends an item and removes it again."""
    erase = node if node.op_type == "SequenceErase" else next(iter(node.outputs[0].consumers()), node)
    return erase.op_type == "SequenceErase" and len(erase.inputs) == 1


def before_append(node: ir.Node, index: int) -> Sequence[ir.Value | None]:
    if node.op_type == "Loop" and index + 2 < len(node.inputs):
        return [node.inputs[index + 2], subgraphs(node)[0].outputs[index + 1]]
    return node.inputs[:1] if _is_append(node) or (node.op_type == "SequenceErase" and _is_copy(node)) else []


def _has_invariant_shape(loop: Loop, item: ir.Value) -> bool:
    if item not in loop.shapes or loop.progress is None:
        return False
    return all(expression(size).free_symbols <= loop.progress.invariant for size in loop.shapes[item])


def _is_stacked(sequence: ir.Value, graph: ir.Graph | None) -> bool:
    joins = (node for node in sequence.consumers() if node.op_type == "ConcatFromSequence" and node.graph is graph)
    return any(node.attributes.get_int("new_axis") for node in joins)


def _joining_axes(sequence: ir.Value) -> Iterator[Any]:
    """A `Chunking.axis` for each join of a list, after any further appends, and `NotImplemented` for any other use."""
    if sequence.is_graph_output():
        yield NotImplemented
    for node in (node for node in sequence.consumers() if node.graph is not None):
        if node.op_type == "ConcatFromSequence":
            yield None if node.attributes.get_int("new_axis") else node.attributes.get_int("axis")
        else:
            yield from _joining_axes(node.outputs[0]) if _is_append(node) else [NotImplemented]
