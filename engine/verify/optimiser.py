"""Keeps ONNX Runtime's optimiser from a fault that no guard in `legalise/fusions.py` knows of."""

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


def every_pass(options: Any) -> None:
    """Configures a session as a user of the download has it. Our own sessions leave one pass out."""
    options.add_session_config_entry("optimization.disable_specified_optimizers", "")


def fence_optimiser(
    model: ir.Model, is_right: Callable[[Session], bool], to_files: Callable[[ir.Model], OnnxFiles] = serialise
) -> bool:
    """Inserts barriers so that `is_right` holds with the optimiser on. False, with the model unchanged, if none help.

    Edges are fenced by kind, which is the operators at their two ends, since the same pattern elsewhere in the graph
    has the same fault. `is_right` runs in a forked process, so it can keep no state.
    """
    edges = _edges(model)

    def suffices(kinds: Sequence[tuple[str, str]]) -> bool:
        def trial() -> bool:
            insert_barriers(model, (place for kind in kinds for place in edges[kind]))
            files = to_files(model)
            return is_right(Session(files, configure=every_pass)) and is_right(Session(files))

        try:
            return run_forked(trial)
        except (CrashError, GraphferryError):
            return False

    rarest_first = sorted(edges, key=lambda kind: len(edges[kind]))
    if not suffices(rarest_first):
        return False
    insert_barriers(model, (place for kind in fewest(rarest_first, suffices) for place in edges[kind]))
    return True


def fewest(items: Sequence[_T], suffices: Callable[[Sequence[_T]], bool]) -> list[_T]:
    """A subset that suffices with no item to spare, found by bisection. All of them together must suffice."""
    needed: list[_T] = []
    while items and not suffices(needed):
        low, high = 0, len(items) - 1
        while low < high:  # to the shortest prefix that suffices, whose last item is needed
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
