"""Edits that instrument a copy of the served graph: extra outputs, substituted values, loop limits and jitter."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.passes.optimiser_guards.barriers import takes_barrier
from engine.passes.optimiser_guards.patterns import constant
from engine.tensors.dtypes import Array
from engine.verify.uploads.feeds import is_float

_MAX_ITERATIONS = 1000
_EXACT_READERS = ("Resize", "Upsample", "Range", "Equal")
_MAX_JITTERED_ELEMENTS = 1 << 22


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
