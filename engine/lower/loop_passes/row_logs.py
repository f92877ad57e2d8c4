"""Replaces a tensor that a loop carries by a log of the writes to it, and applies the log after the loop."""

from __future__ import annotations

from functools import partial, reduce

import onnx_ir as ir

from engine.lower.loop_passes.appends import Chunking
from engine.lower.loop_passes.editing import (
    Loop,
    appended,
    empty_sequence,
    joined,
    operand,
    producer,
    unless_zero,
)
from engine.lower.loop_passes.row_plans import DEFERRED, Plan, Write, plan_for
from engine.lower.symbolic.sizes import INT64
from engine.lower.tracing.loop_notes import ROWS, Rows
from engine.passes.nodes import subgraphs


def defer_writes(loop: Loop) -> dict[ir.Value, Chunking]:
    """Returns the lists that hold the logs. If a log might outgrow its tensor, the loop pauses to apply it."""
    plans = [plan for entering in loop.carried if (plan := plan_for(loop, entering))]
    build, pauses = loop.build, any(plan.needs_pauses for plan in plans)
    if pauses:
        loop.split()
    logs = [_Log(loop, plan) for plan in plans]
    for log in logs:
        log.rewrite()
    logs = [log for log in logs if not log.plan.is_stationary]

    def is_due() -> ir.Value:
        logged = reduce(build.Add, (loop.leaving(log.entering[-1]) for log in logs))
        due = build.Greater(logged, reduce(build.Add, (log.size for log in logs)))
        for log in (log for log in logs if log.plan.reads):  # a position and its negative form must not meet in a log
            passed = build.Mul(build.Add(loop.chunk_index, 1), abs(int(log.plan.step)))
            due = build.Or(due, build.Greater(build.Add(passed, log.plan.span), log.size))
        return due

    if pauses:
        loop.pause(is_due)
    loop.prune()
    return {x: Chunking(axis) for log in logs for x, axis in zip(log.entering[-3:-1], (0, log.plan.dim), strict=True)}


class _Log:
    """Each version of the tensor becomes a state, which has one or both of these parts, in this order.

    - For reads: the positions and the rows of the latest writes, newest first. If the loop always writes the same rows,
      that is all there is to log.
    - The list of positions, the list of rows, and the number of rows in them.
    """

    def __init__(self, loop: Loop, plan: Plan) -> None:
        self._loop, self.plan, build = loop, plan, loop.build
        self._base, self._rank = loop.start(plan.entering), len(loop.shapes[plan.entering])
        self._has_recent = bool(plan.reads) or plan.is_stationary
        self._note = next(iter(plan.writes.values())).node.meta.get(ROWS) if plan.is_stationary else None
        starts: list[tuple[ir.Value, int | None]] = []
        with loop.before(loop.node):
            self.size = self._length(self._base)
            if self._has_recent:
                starts += [(build.constant([], INT64), 1), (build.Slice(self._base, [0], [0], [plan.dim]), self._rank)]
            if self._note:
                producer(starts[1][0]).meta[ROWS] = Rows(plan.dim, self._note.start, self._note.start)
            else:
                starts += [(empty_sequence(build, like), None) for like in (self.size, self._base)]
                starts.append((build.constant(0, INT64), 0))
        self._starts, self.entering = [start for start, _ in starts], [loop.placeholder(*start) for start in starts]
        self._states = {plan.entering: self.entering}
        self._copied = {x: operand(producer(x), 0) for x in plan.versions[1:] if producer(x).op_type == "Identity"}

    def rewrite(self) -> None:
        loop, plan, build = self._loop, self.plan, self._loop.build
        for addition, read in plan.sums:
            with loop.before(addition):
                addend = addition.inputs[1] if addition.op_type == "Add" else build.Neg(addition.inputs[1])
                shape = build.Shape(read.outputs[0])
            _become(addition, "Expand", addend, shape)
        reads = {read: operand(read, 0) for read in plan.reads}
        for version in plan.versions:
            for node, position in loop.uses(version):
                node.replace_input_with(position, self._base)
        leaving = self._state(loop.leaving(plan.entering))
        for carried in zip(self._starts, self.entering, leaving, strict=True):
            loop.carry(*carried)
        for read, version in reads.items():
            self._read_recent(read, *self._state(version)[:2])
        with loop.after(loop.node):
            if plan.is_stationary:
                final = self._applied(*map(loop.final, self.entering))
            else:
                positions, rows, count = map(loop.final, self.entering[-3:])
                final = unless_zero(build, count, partial(self._joined_and_applied, positions, rows), self._base)
        loop.drop(plan.entering, final)

    def _length(self, tensor: ir.Value) -> ir.Value:
        return self._loop.build.Gather(self._loop.build.Shape(tensor), self.plan.dim)

    def _state(self, version: ir.Value) -> list[ir.Value]:
        if version not in self._states:
            if write := self.plan.writes.get(version):
                self._states[version] = self._written(write, self._state(write.parent))
            elif version in self._copied:
                self._states[version] = self._state(self._copied[version])
            else:
                self._states[version] = self._merged(producer(version), version)
        return self._states[version]

    def _written(self, write: Write, state: list[ir.Value]) -> list[ir.Value]:
        loop, build, dim, rows = self._loop, self._loop.build, self.plan.dim, write.rows
        with loop.before(write.node):
            count = self._length(rows)
            if write.node.op_type == "Concat":
                first = build.constant(0, INT64) if write.index is None else build.Squeeze(write.index, [0])
                positions = build.Range(first, build.Add(first, count), 1)
            else:
                positions = build.Reshape(write.index, [-1])
            if self.plan.is_stationary:
                return [positions, rows]
            pairs = zip((positions, rows), state, (0, dim), strict=False) if self._has_recent else ()
            recent = [build.Slice(build.Concat(a, b, axis=at), [0], [self.plan.recent], [at]) for a, b, at in pairs]
            lists = [appended(build, state[-3], positions), appended(build, state[-2], rows)]
            count = build.Add(state[-1], count)
        if rows in loop.shapes:
            loop.shapes[positions] = [loop.shapes[rows][dim]]
        return [*recent, *lists, count]

    def _merged(self, node: ir.Node, version: ir.Value) -> list[ir.Value]:
        """Makes an `If` give the state, with the first part in place of the tensor."""
        loop, index, count = self._loop, version.index() or 0, len(node.outputs)
        for branch in subgraphs(node):
            first, *rest = self._state(branch.outputs[index])
            branch.outputs[index] = loop.result(branch, first)
            for value in rest:
                branch.outputs.append(loop.result(branch, value))
        node.resize_outputs(count + len(self._starts) - 1)
        state = [version, *node.outputs[count:]]
        loop.shapes.pop(version, None)
        for value, start in zip(state, self._starts, strict=True):
            value.name, value.type, value.shape = loop.build.new_name("log"), start.type, None
        return state

    def _read_recent(self, read: ir.Node, positions: ir.Value, rows: ir.Value) -> None:
        """Takes each row that `read` gives from the latest write to its position, if there is one."""
        loop, build, dim, is_slice = self._loop, self._loop.build, self.plan.dim, read.op_type == "Slice"
        with loop.before(read):
            old = build.Slice(*read.inputs) if is_slice else build.Gather(*read.inputs, axis=dim)
            producer(old).meta[ROWS] = read.meta.pop(ROWS)  # for an enclosing loop
            index = build.Squeeze(read.inputs[1], [0]) if is_slice else read.inputs[1]
            wanted = build.Where(build.Less(index, 0), build.Add(index, self.size), index)
            if is_slice:
                first = build.Max(wanted, 0)
                wanted = build.Range(first, build.Add(first, self._length(old)), 1)
            offered = build.Concat(positions, build.Reshape(wanted, [-1]), [-1], axis=0)  # ArgMax needs one at least
            matches = build.cast(build.Equal(build.Unsqueeze(wanted, [-1]), offered), ir.DataType.INT32)
            pool = build.Concat(rows, old if is_slice else build.Unsqueeze(old, [dim]), axis=dim)
            _become(read, "Gather", pool, build.ArgMax(matches, axis=int(is_slice), keepdims=0))
        read.attributes["axis"] = ir.AttrInt64("axis", dim)

    def _joined_and_applied(self, positions: ir.Value, rows: ir.Value) -> ir.Value:
        return self._applied(joined(self._loop.build, positions, 0), joined(self._loop.build, rows, self.plan.dim))

    def _applied(self, positions: ir.Value, rows: ir.Value) -> ir.Value:
        """The tensor after the writes. To an enclosing loop, this is one write that it may defer in turn."""
        build, dim, adds = self._loop.build, self.plan.dim, self.plan.adds
        if adds or self.plan.is_stationary:
            spread = build.Expand(build.Reshape(positions, [-1, *[1] * (self._rank - dim - 1)]), build.Shape(rows))
            result = build.ScatterElements(self._base, spread, rows, axis=dim, reduction="add" if adds else None)
        else:  # ONNX leaves open which of several writes to one position stays, so the last is picked by its number
            numbers = build.Range(self.size, build.Add(self.size, self._length(rows)), 1)
            chosen = build.ScatterElements(build.Range(0, self.size, 1), positions, numbers, reduction="max")
            result = build.Gather(build.Concat(self._base, rows, axis=dim), chosen, axis=dim)
        producer(result).meta.update({DEFERRED: True} | ({ROWS: self._note} if self._note else {}))
        return result


def _become(node: ir.Node, op_type: str, *inputs: ir.Value | None) -> None:
    """Changes a node in place, so that whatever refers to its result stays valid."""
    node.op_type = op_type
    node.resize_inputs(len(inputs))
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)
