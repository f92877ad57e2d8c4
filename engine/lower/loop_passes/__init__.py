"""Rewrites the loops that would take quadratic time, since ONNX copies a tensor or a list for each change to it."""

from __future__ import annotations

from engine.graph.builder import Builder
from engine.lower.loop_passes.appends import append_in_chunks, collect_by_scanning, find_appends
from engine.lower.loop_passes.editing import Loop
from engine.lower.loop_passes.row_logs import defer_writes
from engine.lower.tracing.loop_notes import PROGRESS
from engine.lower.tracing.tracer import Tracer


def make_loops_linear(tracer: Tracer) -> None:
    graph = tracer.builder.graph
    build = Builder(graph, tracer.builder.opset, prefix="loop_")
    for node in reversed([node for node in graph.all_nodes() if node.op_type == "Loop"]):  # inner loops first
        build.metadata = dict(node.metadata_props)
        loop = Loop(build, node, tracer.shapes)
        collect_by_scanning(loop)
        if PROGRESS in node.meta:
            lists = find_appends(loop)
            lists |= defer_writes(loop)
            collect_by_scanning(loop)
            append_in_chunks(loop, {entering: how for entering, how in lists.items() if entering in loop.carried})
