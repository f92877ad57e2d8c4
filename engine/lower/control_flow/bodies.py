"""The body of an `If` or `Loop` while it is traced, and a plain `If` on ONNX values."""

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


class Side:
    """It can be entered more than once: its results are built only when the other side's are known."""

    def __init__(self, condition: Any = None, holds: bool = True) -> None:
        tracer = current()
        self.body, self.frame = tracer.checks.new_body(), tracer.memory.new_frame()
        if condition is not None:
            with self.entered():
                tracer.shape_env.suppose(expression(condition) if holds else sympy.Not(expression(condition)))

    @contextmanager
    def entered(self) -> Iterator[None]:
        tracer = current()
        with tracer.checks.body(self.body), tracer.memory.entered(self.frame):
            yield

    @property
    def is_empty(self) -> bool:
        return not self.body.nodes[0] and not self.frame.written

    @property
    def graph(self) -> ir.Graph:
        """Once its node is built."""
        graph = self.body.nodes[0][0].graph
        assert graph is not None
        return graph

    def zero(self, *more: ir.Value) -> ir.Value:
        """A result that depends on every check of the body."""
        build: Builder = current().builder
        return reduce(build.Add, [*more, *self.body.passed] or [build.constant(0, ir.DataType.INT64)])


def if_node(
    condition: Any, sides: Sequence[Side], results: Sequence[Callable[[], Sequence[ir.Value]]]
) -> list[ir.Value]:
    tracer = current()
    build = tracer.builder
    metadata, outputs, graphs = build.metadata, [], []
    for side, result in zip(sides, results, strict=True):
        with side.entered():
            outputs.append(list(result()))
    has_checks = any(side.body.passed for side in sides)
    if not outputs[0] and not has_checks:
        return []
    for side, values in zip(sides, outputs, strict=True):
        with side.entered():
            graphs.append(build.subgraph([], [*values, *([side.zero()] if has_checks else [])]))
    build.metadata = metadata
    branches = {"then_branch": graphs[0], "else_branch": graphs[1]}
    finals = list(build.node("If", [tracer.sizes.scalar(condition)], branches, len(graphs[0].outputs)))
    for final, inner in zip(finals, graphs[0].outputs, strict=True):
        final.type = inner.type
    if has_checks:
        tracer.checks.passed.append(finals.pop())
    return finals


def select(
    condition: Any, then: Callable[[], Sequence[ir.Value]], otherwise: Callable[[], Sequence[ir.Value]]
) -> list[ir.Value]:
    """For sides that change nothing."""
    return if_node(condition, [Side(condition), Side(condition, False)], [then, otherwise])
