"""Edits a finished `Loop` node: follows and changes what it carries, and splits its iterations into chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from engine.graph.builder import Builder
from engine.lower.symbolic.sizes import INT64, Size
from engine.lower.tracing.loop_notes import PROGRESS, Progress
from engine.passes.nodes import subgraphs

Parents = Callable[[ir.Node, int], Sequence[ir.Value | None]]
"""The values that a node's output at this index is a changed version of. Empty if it is not such a change."""


class Loop:
    """Each carried value is named by the body's input for it."""

    def __init__(self, build: Builder, node: ir.Node, shapes: dict[ir.Value, Sequence[Size]]) -> None:
        self.build, self.node, self.shapes = build, node, shapes
        self.body = node.attributes["body"].as_graph()
        self.progress: Progress | None = node.meta.get(PROGRESS)
        self.chunk_index = self.body.inputs[0]
        """The number of iterations since the last pause."""
        self.prune()

    @property
    def carried(self) -> list[ir.Value]:
        return list(self.body.inputs)[2:]

    def start(self, entering: ir.Value) -> ir.Value:
        return operand(self.node, self.body.inputs.index(entering))

    def leaving(self, entering: ir.Value) -> ir.Value:
        return self.body.outputs[self.body.inputs.index(entering) - 1]

    def final(self, entering: ir.Value) -> ir.Value:
        return self.node.outputs[self.body.inputs.index(entering) - 2]

    def prune(self) -> None:
        """Removes the body's unused nodes, such as the read that makes a view which is then only written to."""
        self._live: set[ir.Node] = set()
        stack: list[ir.Value | None] = list(self.body.outputs)
        nodes = set(self.body.all_nodes())
        while stack:
            if (value := stack.pop()) and (node := value.producer()) in nodes and node and node not in self._live:
                self._live.add(node)
                stack += [*node.inputs, *(output for graph in subgraphs(node) for output in graph.outputs)]
        for node in nodes - self._live:
            for position in range(len(node.inputs)):
                node.replace_input_with(position, None)
            if node.graph is not None:
                node.graph.remove(node)

    def uses(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        """Its uses in the body. The nodes of discarded trial traces use it too."""
        return [(node, position) for node, position in value.uses() if node in self._live]

    def versions(self, entering: ir.Value, parents: Parents) -> list[ir.Value]:
        """The values through which a carried value passes in an iteration. Empty unless it always passes through."""
        found, exits = {entering: None}, {self.leaving(entering)}
        stack: list[ir.Value | None] = [self.leaving(entering)]
        while stack:
            if (value := stack.pop()) is None or value in found:
                continue
            found[value], node, index = None, value.producer(), value.index() or 0
            if node is None or node not in self._live:
                return []
            if node.op_type == "If":
                earlier: Sequence[ir.Value | None] = [branch.outputs[index] for branch in subgraphs(node)]
                exits.update(filter(None, earlier))
            elif (earlier := parents(node, index)) and node.op_type == "Loop":
                found[subgraphs(node)[0].inputs[index + 2]] = None
                exits.add(subgraphs(node)[0].outputs[index + 1])
            if not earlier:
                return []
            stack += earlier
        return [] if any(value.is_graph_output() for value in found.keys() - exits) else list(found)

    @contextmanager
    def before(self, node: ir.Node) -> Iterator[None]:
        with self.build.scope() as nodes:
            yield
        assert node.graph is not None
        node.graph.insert_before(node, nodes)

    @contextmanager
    def after(self, node: ir.Node) -> Iterator[None]:
        with self.build.scope() as nodes:
            yield
        assert node.graph is not None
        node.graph.insert_after(node, nodes)

    @contextmanager
    def ending(self, graph: ir.Graph) -> Iterator[None]:
        with self.build.scope() as nodes:
            yield
        graph.extend(nodes)

    def result(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        """`value`, or a copy of it, as a graph's output must be."""
        if (node := value.producer()) and node.graph is graph and not value.is_graph_output():
            return value
        with self.ending(graph):
            return self.build.fresh_copy(value)

    def placeholder(self, like: ir.Value, rank: int | None) -> ir.Value:
        shape = None if rank is None else ir.Shape([None] * rank)
        return ir.Value(name=self.build.new_name("carry"), type=like.type, shape=shape)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes over the uses, the name and the shape of `old`."""
        new.name, new.shape = old.name, old.shape
        if old in self.shapes:
            self.shapes[new] = self.shapes[old]
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def carry(self, start: ir.Value, entering: ir.Value, leaving: ir.Value) -> None:
        count, outputs = len(self.carried), list[ir.Value | None](self.node.outputs)
        self.body.inputs.append(entering)
        self.body.outputs.insert(count + 1, self.result(self.body, leaving))
        self._rebuild([*self.node.inputs, start], [*outputs[:count], None, *outputs[count:]])

    def scan(self, item: ir.Value) -> None:
        """Adds a scan output, which is the last of the node's outputs."""
        self.body.outputs.append(self.result(self.body, item))
        self.body.outputs[-1].shape = item.shape
        self._rebuild(list(self.node.inputs), [*self.node.outputs, None])

    def drop(self, entering: ir.Value, final: ir.Value) -> None:
        """Stops carrying a value that the body no longer needs. `final` takes the place of its result."""
        position = self.body.inputs.index(entering)
        inputs, outputs = list(self.node.inputs), list[ir.Value | None](self.node.outputs)
        self.replace(self.final(entering), final)
        del inputs[position], outputs[position - 2]
        self.body.inputs.pop(position)
        self.body.outputs.pop(position - 1)
        self._rebuild(inputs, outputs)

    def _rebuild(self, inputs: Sequence[ir.Value | None], earlier: Sequence[ir.Value | None]) -> None:
        old = self.node
        with self.before(old):
            results = self.build.node("Loop", inputs, {"body": self.body}, len(earlier))
        for result, previous, inner in zip(results, earlier, list(self.body.outputs)[1:], strict=True):
            result.type = inner.type
            if previous is not None:
                self.replace(previous, result)
        self.node = producer(results[0])
        assert old.graph is not None
        old.graph.remove(old, safe=True)

    def split(self) -> Loop:
        """Puts the loop inside another, which resumes it after each `pause`. Returns that outer loop."""
        build, body, old = self.build, self.body, self.node
        limit, keep_going, *starts = old.inputs
        carried, index = self.carried, body.inputs[0]
        done, position, going = (build.placeholder(dtype, []) for dtype in (INT64, INT64, ir.DataType.BOOL))
        # The body's own index restarts after a pause, so the model's index is carried.
        index.replace_all_uses_with(position)
        with self.ending(body):
            following = build.Add(position, 1)
        with self.before(old):
            empty = [empty_sequence(build, scanned) for scanned in old.outputs[len(carried) :]]
        with build.scope():
            header = [build.placeholder(INT64, []), build.placeholder(ir.DataType.BOOL, [])]
            resumed = [self.placeholder(value, None if value.shape is None else len(value.shape)) for value in carried]
            chunks = [self.placeholder(sequence, None) for sequence in empty]
            first = build.placeholder(ir.DataType.BOOL, [])
            body.inputs.extend([position, going])
            body.outputs.insert(len(carried) + 1, following)
            body.outputs.insert(len(carried) + 2, self.result(body, body.outputs[0]))
            inputs = [limit and build.Sub(limit, done), first, *resumed, done, first]
            results = build.node("Loop", inputs, {"body": body}, len(body.outputs) - 1)
            for result, inner in zip(results, list(body.outputs)[1:], strict=True):
                result.type = inner.type
            reached, still = results[len(carried) : len(carried) + 2]
            more = build.And(still, build.Less(reached, limit)) if limit else still
            longer = [appended(build, *pair) for pair in zip(chunks, results[len(carried) + 2 :], strict=True)]
            outputs = [more, *results[: len(carried) + 2], *longer]
            graph = build.subgraph([*header, *resumed, done, first, *chunks], outputs)
        with self.before(old):
            inputs = [None, build.constant(True), *starts, build.constant(0, INT64), keep_going, *empty]
            finals = build.node("Loop", inputs, {"body": graph}, len(outputs) - 1)
            for final, inner in zip(finals, outputs[1:], strict=True):
                final.type = inner.type
            scans = [joined(build, sequence, 0) for sequence in finals[len(carried) + 2 :]]
        for previous, final in zip(old.outputs, [*finals[: len(carried)], *scans], strict=True):
            self.replace(previous, final)
        assert old.graph is not None
        old.graph.remove(old, safe=True)
        self.node, self.chunk_index = producer(results[0]), index
        return Loop(build, producer(finals[0]), self.shapes)

    def pause(self, condition: Callable[[], ir.Value]) -> None:
        """Makes a loop that was `split` return to the outer one after an iteration in which `condition()` holds."""
        with self.ending(self.body):
            self.body.outputs[0] = self.build.And(self.body.outputs[0], self.build.Not(condition()))


def producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def operand(node: ir.Node, position: int) -> ir.Value:
    value = node.inputs[position]
    assert value is not None
    return value


def empty_sequence(build: Builder, like: ir.Value) -> ir.Value:
    assert like.dtype is not None
    return build.typed(ir.SequenceType(ir.TensorType(like.dtype)), "SequenceEmpty", dtype=like.dtype)


def appended(build: Builder, sequence: ir.Value, item: ir.Value) -> ir.Value:
    assert sequence.type is not None
    return build.typed(sequence.type, "SequenceInsert", sequence, item)


def joined(build: Builder, sequence: ir.Value, axis: int, *, new_axis: bool = False) -> ir.Value:
    assert sequence.dtype is not None
    return build.typed(ir.TensorType(sequence.dtype), "ConcatFromSequence", sequence, axis=axis, new_axis=int(new_axis))


def unless_zero(build: Builder, count: ir.Value, then: Callable[[], ir.Value], otherwise: ir.Value) -> ir.Value:
    """`then()`, or `otherwise` if `count` is 0: ONNX cannot join an empty sequence."""
    with build.scope():
        then_branch = build.subgraph([], [then()])
    with build.scope():
        else_branch = build.subgraph([], [otherwise])
    assert otherwise.type is not None
    return build.typed(otherwise.type, "If", build.Greater(count, 0), then_branch=then_branch, else_branch=else_branch)
