"""Traces the subgraphs of `If` and `Loop` nodes, and builds an `If` on plain ONNX values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import onnx_ir as ir
import sympy

from engine.graph.builder import Builder
from engine.lower.tracing.tracer import current
from engine.torch_private import expression


class Subgraph:
    """A branch or loop body. It can be re-entered, since a branch's outputs depend on what the other one returns."""

    def __init__(self, condition: Any = None, holds: bool = True) -> None:
        tracer = current()
        self.body, self.frame = tracer.checks.new_body(), tracer.mutations.new_frame()
        if condition is not None:
            with self.entered():
                tracer.shape_env.enter_branch(expression(condition) if holds else sympy.Not(expression(condition)))

    @contextmanager
    def entered(self) -> Iterator[None]:
        tracer = current()
        with tracer.checks.body(self.body), tracer.mutations.entered(self.frame):
            yield

    @property
    def is_empty(self) -> bool:
        return not self.body.nodes[0] and not self.frame.written

    @property
    def graph(self) -> ir.Graph:
        """The finished graph. Available once its `If` or `Loop` node has been built."""
        graph = self.body.nodes[0][0].graph
        assert graph is not None
        return graph

    def zero(self, *more: ir.Value) -> ir.Value:
        """A zero that depends on every check in the body, to be used as an extra output."""
        build: Builder = current().builder
        return reduce(build.Add, [*more, *self.body.passed] or [build.constant(0, ir.DataType.INT64)])


def if_node(
    condition: Any, branches: Sequence[Subgraph], results: Sequence[Callable[[], Sequence[ir.Value]]]
) -> list[ir.Value]:
    tracer = current()
    build = tracer.builder
    metadata, outputs, graphs = build.metadata, [], []
    for branch, result in zip(branches, results, strict=True):
        with branch.entered():
            outputs.append(list(result()))
    has_checks = any(branch.body.passed for branch in branches)
    if not outputs[0] and not has_checks:
        return []
    for branch, values in zip(branches, outputs, strict=True):
        with branch.entered():
            graphs.append(build.subgraph([], [*values, *([branch.zero()] if has_checks else [])]))
    build.metadata = metadata
    attributes = {"then_branch": graphs[0], "else_branch": graphs[1]}
    finals = list(build.node("If", [tracer.sizes.scalar(condition)], attributes, len(graphs[0].outputs)))
    for final, inner in zip(finals, graphs[0].outputs, strict=True):
        final.type = inner.type
    if has_checks:
        tracer.checks.passed.append(finals.pop())
    return finals


def select(
    condition: Any, then: Callable[[], Sequence[ir.Value]], otherwise: Callable[[], Sequence[ir.Value]]
) -> list[ir.Value]:
    """An `If` for branches that return ONNX values and mutate nothing."""
    return if_node(condition, [Subgraph(condition), Subgraph(condition, False)], [then, otherwise])
