"""The graphs that are compared to verify an upload, their instrumented copies, and lazily created sessions for them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import GraphferryError
from engine.graph.describe import dtype_name
from engine.passes.optimiser_guards.barriers import takes_barrier
from engine.passes.optimiser_guards.patterns import constant
from engine.tensors.dtypes import Array
from engine.verify.compare import RELATIVE_TOLERANCES
from engine.verify.uploads.evaluator import is_evaluable
from engine.verify.uploads.feeds import is_float

_QUANTISED_JITTER = 1e-4
"""Enough to move some values to the next step of an 8-bit grid, as a different order of rounding would."""
_JITTERED_COPIES = 3
_MAX_ITERATIONS = 1000
_EXACT_READERS = ("Resize", "Upsample", "Range", "Equal")
_MAX_JITTERED_ELEMENTS = 1 << 22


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
        return self.changed(limit_loops)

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
        return self.changed(partial(add_outputs, names=sorted(names)))

    @cached_property
    def measuring(self) -> Session:
        return self.changed(count_elements)

    def jittered(self) -> Iterator[Session]:
        """Yields one at a time, since each holds a copy of the weights. Weights in a data file are not jittered."""
        change = partial(jitter_weights, random=np.random.default_rng(0), min_jitter=self.jitter)
        for _ in range(_JITTERED_COPIES):
            yield self.unoptimised if self._graphs.files.weights else self.changed(change)


def values_by_name(model: ir.Model) -> dict[str, ir.Value]:
    return {value.name: value for node in model.graph for value in node.outputs if value.name}


def add_outputs(model: ir.Model, names: Collection[str]) -> None:
    """Adds the named intermediate values to the graph's outputs."""
    values = values_by_name(model)
    model.graph.outputs.extend(values[name] for name in names if name in values and not values[name].is_graph_output())


def count_elements(model: ir.Model) -> None:
    """Adds an output with the element count of each intermediate tensor."""
    counts = [ir.node("Size", [value]) for value in values_by_name(model).values() if takes_barrier(value)]
    model.graph.extend(counts)
    model.graph.outputs.extend(node.outputs[0] for node in counts)
    passes.NameFixPass()(model)


def overwrite(model: ir.Model, contents: Mapping[str, Array]) -> None:
    """Replaces the named intermediate values with constants."""
    values = values_by_name(model)
    for name, array in contents.items():
        fixed = ir.node("Constant", [], {"value": ir.tensor(array)})
        (new,), old = fixed.outputs, values[name]
        new.name, new.type, old.name = name, old.type, f"{name} as computed"
        model.graph.insert_before(model.graph[0], fixed)
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def limit_loops(model: ir.Model) -> None:
    """Makes each loop fail with an index out of range after `_MAX_ITERATIONS`. It works only with the optimiser off."""
    for loop in [node for node in model.graph.all_nodes() if node.op_type == "Loop"]:
        body = loop.attributes["body"].as_graph()
        table = ir.node("Constant", [], {"value": ir.tensor(np.zeros(_MAX_ITERATIONS, np.float32))})
        body.extend([table, ir.node("Gather", [table.outputs[0], body.inputs[0]])])
    passes.NameFixPass()(model)


def jittered(array: Array, random: np.random.Generator, min_jitter: float) -> Array:
    """Adds noise of a few units in the last place, or of the relative size `min_jitter` if that is larger."""
    fraction = max(min_jitter, {8: 1e-15, 4: 2e-6, 2: 2e-3}.get(array.itemsize, 0))
    return np.asarray(array * (1 + fraction * random.uniform(-1, 1, array.shape))).astype(array.dtype)


def jitter_weights(model: ir.Model, random: np.random.Generator, min_jitter: float) -> None:
    """Leaves whole numbers unchanged, and also constants that determine sizes or are compared for equality."""
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for value in [value for graph in model.graphs() for value in graph.initializers.values()]:
        if not value.const_value or value.const_value.size > _MAX_JITTERED_ELEMENTS:
            continue
        array = constant(value)
        if array is None or not is_float(array) or any(node.op_type in _EXACT_READERS for node in value.consumers()):
            continue
        if (array != np.round(array)).any():
            value.const_value = ir.tensor(jittered(array, random, min_jitter), name=value.name)
