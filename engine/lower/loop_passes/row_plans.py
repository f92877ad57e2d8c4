"""Finds the tensors whose rows a loop writes, and whether its reads allow those writes to be deferred.

A loop may read rows near those that it writes: the latest rows are kept at hand, and any other comes from the tensor as
it was before.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from engine.lower.loop_passes.editing import Loop, operand, producer
from engine.lower.symbolic.sizes import known, maybe_static
from engine.lower.tracing.loop_notes import ROWS, Rows

DEFERRED = "deferred"
"""In the `meta` of the node that applies an inner loop's log."""
_FEW_ROWS, _FEW_ELEMENTS = 16, 4096
"""A tensor that is known to be this small is quicker to copy than to log."""
_MAX_RECENT_ROWS = 256
_RESHAPES = ("Reshape", "Unsqueeze", "Squeeze")


@dataclass
class Write:
    node: ir.Node
    parent: ir.Value
    dim: int
    rows: ir.Value
    index: ir.Value | None
    """The positions. For a `Concat`, only the first position, or None if that is 0."""
    helpers: Sequence[ir.Node] = ()
    """The other nodes that read the parent for this write."""


@dataclass
class Plan:
    entering: ir.Value
    versions: list[ir.Value]
    writes: dict[ir.Value, Write]
    reads: list[ir.Node]
    dim: int
    sums: list[tuple[ir.Node, ir.Node]] = field(default_factory=list)
    """The addition and the read in each `rows += x`."""
    adds: bool = False
    """Whether every write adds to its rows, so that only the addends are logged."""
    step: Any = None
    """How far all the positions move in each iteration, if that is always the same."""
    span: int = 0
    """How many consecutive rows cover the positions of one iteration."""
    recent: int = 0
    """How many of the latest rows the reads need."""

    @property
    def is_stationary(self) -> bool:
        """Whether it always writes the same rows, as `table[i, j] = ...` does for each `j`."""
        return bool(self.step == 0)

    @property
    def needs_pauses(self) -> bool:
        """Without reads, positions that keep moving one way soon leave the tensor, which bounds the log."""
        return not self.is_stationary and (self.step is None or bool(self.reads))


def plan_for(loop: Loop, entering: ir.Value) -> Plan | None:
    def parents(node: ir.Node, _index: int) -> Sequence[ir.Value | None]:
        write = _as_write(loop, node)
        return node.inputs if node.op_type == "Identity" else [write.parent] if write else []

    versions = loop.versions(entering, parents) if entering in loop.shapes else []
    writes = {value: write for value in versions[1:] if (write := _as_write(loop, producer(value)))}
    if len(dims := {write.dim for write in writes.values()}) != 1 or _is_small(loop.shapes[entering], *dims):
        return None
    own = {producer(value) for value in versions[1:]}
    own |= {node for write in writes.values() for node in write.helpers if _has_one_use(loop, node.outputs[0])}
    uses = [use for version in versions for use in loop.uses(version)]
    if any(position for _, position in uses):
        return None
    reads = [node for node, _ in uses if node not in own and node.op_type != "Shape"]
    plan = Plan(entering, versions, writes, reads, dims.pop())
    replacing = [write for write in writes.values() if not write.node.attributes.get_string("reduction")]
    sums = [found for write in replacing if (found := _as_sum(loop, write))]
    _measure(loop, plan)
    if len(sums) == len(replacing) and set(plan.reads) == {read for _, read in sums} and not plan.is_stationary:
        plan.adds, plan.sums, plan.reads = True, sums, []
    elif len(replacing) < len(writes):
        return None
    return plan if not plan.reads or 0 < plan.recent <= _MAX_RECENT_ROWS else None


def _has_one_use(loop: Loop, value: ir.Value) -> bool:
    return len(loop.uses(value)) == 1 and not value.is_graph_output()


def _is_small(shape: Sequence[int], dim: int) -> bool:
    rows, elements = maybe_static(shape[dim]), maybe_static(math.prod(shape))
    return (isinstance(rows, int) and rows <= _FEW_ROWS) or (isinstance(elements, int) and elements <= _FEW_ELEMENTS)


def _as_write(loop: Loop, node: ir.Node) -> Write | None:
    """Recognises the nodes that `slice_scatter`, `index_copy`, `index_put` and `index_add` make, or an inner loop."""
    if DEFERRED in node.meta and node.op_type == "Gather":
        pool, chosen = (producer(operand(node, position)) for position in range(2))
        return Write(
            node, operand(pool, 0), node.attributes["axis"].as_int(), operand(pool, 1), chosen.inputs[1], [pool]
        )
    if node.op_type == "Concat" and ROWS in node.meta:
        has_before = node.meta[ROWS].start != 0
        helpers = [producer(operand(node, i)) for i in range(len(node.inputs)) if i != has_before]
        first = operand(helpers[0], 2) if has_before else None
        return Write(node, operand(helpers[0], 0), node.meta[ROWS].dim, operand(node, has_before), first, helpers)
    if node.op_type != "ScatterElements" or node.attributes.get_string("reduction", "add") != "add":
        return None
    x, index, rows = (operand(node, position) for position in range(3))
    if (spread := index.producer()) and spread.op_type == "Expand":
        index = operand(spread, 0)
    if DEFERRED in node.meta:
        return Write(node, x, node.attributes["axis"].as_int(), rows, index)
    if not all(value in loop.shapes for value in (x, index, rows)):
        return None
    shape, places = loop.shapes[x], loop.shapes[index]
    dim = node.attributes["axis"].as_int() % len(shape)
    sizes = zip(shape, [*[1] * (len(shape) - len(places)), *places], loop.shapes[rows], strict=True)
    are_whole_rows = all(
        known(new == place) if axis == dim else known(place == 1) and known(new == own)
        for axis, (own, place, new) in enumerate(sizes)
    )
    return Write(node, x, dim, rows, index) if are_whole_rows else None


def _unshaped(value: ir.Value | None) -> list[ir.Value | None]:
    """`value`, and each value before it that differs only in shape."""
    node = value and value.producer()
    return [value, *_unshaped(node.inputs[0])] if node and node.op_type in _RESHAPES else [value]


def _as_sum(loop: Loop, write: Write) -> tuple[ir.Node, ir.Node] | None:
    """The addition and the read, if the write adds to the very rows that it replaces, and nothing else sees the sum."""
    path = _unshaped(write.rows)
    addition = path[-1] and path[-1].producer()
    if not addition or addition.op_type not in ("Add", "Sub") or not (read := operand(addition, 0).producer()):
        return None
    values = [value for value in (*path, read.outputs[0]) if value]
    if write.rows not in loop.shapes or read.inputs[0] is not write.parent:
        return None
    if not all(_has_one_use(loop, value) for value in values):
        return None
    is_same = ROWS in read.meta and read.meta[ROWS] == write.node.meta.get(ROWS)
    if read.op_type == "Gather" and read.attributes.get_int("axis") == write.dim and write.node.op_type != "Concat":
        is_one = known(loop.shapes[write.rows][write.dim] == 1)  # a repeated position would be added to only once
        is_same |= is_one and _unshaped(read.inputs[1])[-1] is _unshaped(write.index)[-1]
    can_negate = write.rows.dtype is not None and write.rows.dtype.is_signed()
    return (addition, read) if is_same and (addition.op_type == "Add" or can_negate) else None


def _measure(loop: Loop, plan: Plan) -> None:
    """Sets `step`, `span` and `recent`, if all positions are at constant distances and move at one rate."""
    nodes = [*(write.node for write in plan.writes.values()), *plan.reads]
    ranges: list[Rows] = [node.meta[ROWS] for node in nodes if ROWS in node.meta]
    if len(ranges) < len(nodes) or any(rows.dim != plan.dim or rows.stop is None for rows in ranges):
        return
    if any(read.op_type not in ("Gather", "Slice") for read in plan.reads):
        return
    assert loop.progress is not None
    step, written = loop.progress.step_of(ranges[0].start), ranges[: len(plan.writes)]
    lengths = [(rows.stop - rows.start).expand() for rows in written]
    offsets = [(end - ranges[0].start).expand() for rows in ranges for end in (rows.start, rows.stop)]
    if step is None or not all(length.is_Integer and length > 0 for length in lengths):
        return
    if step == 0 and len(set(written)) == 1:
        plan.step, plan.recent = step, int(lengths[0])
    elif step.is_nonzero and all(offset.is_Integer for offset in offsets):
        plan.step, plan.span = step, int(max(offsets) - min(offsets))
        if step.is_Integer:
            plan.recent = ((plan.span - 1) // abs(int(step)) + 1) * int(sum(lengths))
