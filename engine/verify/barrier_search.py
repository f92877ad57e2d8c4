"""Searches for barriers that stop a bug in ONNX Runtime's optimiser which `passes/optimiser_guards/` does not know."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import GraphferryError
from engine.passes.finalise import serialise
from engine.passes.optimiser_guards.barriers import Place, insert_barriers, takes_barrier
from engine.process.forked import CrashError, run_forked

_T = TypeVar("_T")


def enable_all_passes(options: Any) -> None:
    """Enables every optimiser pass, as for someone who runs the downloaded model. Our own sessions disable one."""
    options.add_session_config_entry("optimization.disable_specified_optimizers", "")


def find_barriers(
    model: ir.Model, is_right: Callable[[Session], bool], to_files: Callable[[ir.Model], OnnxFiles] = serialise
) -> bool:
    """Inserts barriers so that `is_right` holds with the optimiser on. If none help, returns False and inserts none.

    Edges are grouped by the operator types at their two ends, because the same pattern elsewhere in the graph triggers
    the same bug. `is_right` runs in a forked process, so it cannot keep state.
    """
    edges = _edges(model)

    def suffices(kinds: Sequence[tuple[str, str]]) -> bool:
        def trial() -> bool:
            insert_barriers(model, (place for kind in kinds for place in edges[kind]))
            files = to_files(model)
            return is_right(Session(files, configure=enable_all_passes)) and is_right(Session(files))

        try:
            return run_forked(trial)
        except (CrashError, GraphferryError):
            return False

    rarest_first = sorted(edges, key=lambda kind: len(edges[kind]))
    if not suffices(rarest_first):
        return False
    insert_barriers(model, (place for kind in minimal_subset(rarest_first, suffices) for place in edges[kind]))
    return True


def minimal_subset(items: Sequence[_T], suffices: Callable[[Sequence[_T]], bool]) -> list[_T]:
    """Finds by bisection a subset that suffices and from which no item can be removed. The full set must suffice."""
    needed: list[_T] = []
    while items and not suffices(needed):
        low, high = 0, len(items) - 1
        while low < high:  # finds the shortest prefix that suffices, whose last item is therefore needed
            middle = (low + high) // 2
            low, high = (low, middle) if suffices([*needed, *items[: middle + 1]]) else (middle + 1, high)
        needed.append(items[low])
        items = items[:low]
    return needed


def _edges(model: ir.Model) -> dict[tuple[str, str], list[Place]]:
    edges = defaultdict(list)
    for node in model.graph.all_nodes():
        for position, value in enumerate(node.inputs):
            if value is not None and not value.is_initializer() and takes_barrier(value):
                source = value.producer()
                edges[source.op_type if source else "", node.op_type].append((node, position))
    return {kind: places for kind, places in edges.items() if kind[0] != "Constant"}
