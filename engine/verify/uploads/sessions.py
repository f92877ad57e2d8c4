"""The graphs that are compared to verify an upload, and their sessions. Each is created when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import GraphferryError
from engine.graph.describe import dtype_name
from engine.verify.compare import RELATIVE_TOLERANCES
from engine.verify.uploads import instrument
from engine.verify.uploads.evaluator import is_evaluable

_QUANTISED_JITTER = 1e-4
"""Enough to move some values to the next step of an 8-bit grid, as a different order of rounding would."""
_JITTERED_COPIES = 3


@dataclass(frozen=True)
class UploadGraphs:
    served: ir.Model
    files: OnnxFiles
    """`served`, serialised."""
    corrected: Collection[str]
    """The operators whose kernels were corrected."""
    uploaded: Callable[[], ir.Model] | None
    """Returns the graph as it was uploaded. None if that graph is served unchanged."""
    plain: Callable[[], ir.Model]
    """Returns the upload at the served opset, with nothing else changed."""
    without: Callable[[Collection[str]], ir.Model]
    """Returns the served graph with the given operators left uncorrected."""
    to_files: Callable[[ir.Model], OnnxFiles]


def _without_prepacking(options: Any) -> None:
    """Prepacking the weights takes longer than it saves in a few runs."""
    options.add_session_config_entry("session.disable_prepacking", "1")


def open_session(files: OnnxFiles, *, optimise: bool) -> Session:
    packs = files.weights is not None or b"MatMulNBits" in files.graph[: 1 << 20]
    return Session(files, optimise=optimise, configure=None if packs else _without_prepacking)


class UploadSessions:
    """Every session except `served` has the optimiser off."""

    def __init__(self, graphs: UploadGraphs) -> None:
        self._graphs = graphs
        self.served = open_session(graphs.files, optimise=True)
        nodes = list(graphs.served.graph.all_nodes())
        dtypes = {value.dtype for node in nodes for value in (*node.inputs, *node.outputs) if value is not None}
        self.tolerance = max(
            (RELATIVE_TOLERANCES.get(dtype_name(dtype), 0.0) for dtype in dtypes if dtype), default=0.0
        )
        """The tolerance of the narrowest float in the graph."""
        self.jitter = _QUANTISED_JITTER if any("Quantize" in node.op_type for node in nodes) else 0.0
        self.has_loops = any(node.op_type == "Loop" for node in nodes)

    def of(self, model: ir.Model) -> Session:
        return open_session(self._graphs.to_files(model), optimise=False)

    def changed(self, change: Callable[[ir.Model], None]) -> Session:
        model = self._graphs.served.clone()
        change(model)
        return self.of(model)

    def if_it_loads(self, make: Callable[[], ir.Model]) -> Session | None:
        try:
            return self.of(make())
        except GraphferryError:
            return None

    @cached_property
    def original(self) -> Session | None:
        """None if the upload does not load, or has external data, since running it would need a second data file."""
        if self._graphs.uploaded is None:
            return self.unoptimised
        return None if self._graphs.files.weights else self.if_it_loads(self._graphs.uploaded)

    @cached_property
    def unoptimised(self) -> Session:
        return open_session(self._graphs.files, optimise=False)

    @cached_property
    def limited(self) -> Session:
        return self.changed(instrument.limit_loops)

    @cached_property
    def plain(self) -> ir.Model:
        return self._graphs.plain()

    @cached_property
    def evaluable(self) -> list[ir.Node]:
        return [node for node in self.plain.graph if is_evaluable(node)]

    @cached_property
    def instrumented(self) -> Session:
        """Also outputs the inputs and results of the nodes that the reference evaluator checks."""
        names = {str(value.name) for node in self.evaluable for value in (*node.inputs, *node.outputs) if value}
        return self.changed(partial(instrument.add_outputs, names=sorted(names)))

    @cached_property
    def measuring(self) -> Session:
        return self.changed(instrument.count_elements)

    def jittered(self) -> Iterator[Session]:
        """Yields one at a time, since each holds a copy of the weights. Weights in a data file are not jittered."""
        change = partial(instrument.jitter_weights, random=np.random.default_rng(0), min_jitter=self.jitter)
        for _ in range(_JITTERED_COPIES):
            yield self.unoptimised if self._graphs.files.weights else self.changed(change)
