"""Caches a build's graph as ONNX Runtime optimises it for this CPU, and its forms for Winograd and ragged batches."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import onnx
import orjson
from onnx import helper

from engine.backends.onnxruntime.optimised_cache import (
    CACHED_GRAPH,
    RAGGED_STAGES,
    WINOGRAD_GRAPH,
    WINOGRAD_WEIGHTS,
    cache_folder_name,
    has_vnni,
    load_from_cache,
    save_to_cache,
)
from engine.backends.onnxruntime.ragged_session import stages_to_bytes
from engine.backends.onnxruntime.session import Session
from engine.convert.onnx_import.saturation import with_signed_weights
from engine.errors import GraphferryError
from engine.optimise.fusion.residuals import tie_residuals
from engine.optimise.ragged.trial import ragged_stages
from engine.optimise.samples import Sampler
from engine.optimise.winograd.layers import find_layers
from engine.optimise.winograd.rewrite import save_weights, with_winograd
from engine.optimise.winograd.trial import min_sides
from engine.process.forked import try_forked
from engine.store.folder import DESCRIPTION_FILE, ONNX_FILE, SERVED_FILE, WEIGHTS_FILE
from engine.tensors.compare import agree
from engine.tensors.ports import TensorSpec

_CACHED_GRAPH_BYTES = range(1 << 20, 1 << 30)
"""A smaller model loads quickly anyway, and a larger one would take too much memory and disk."""
_CACHE_TIMEOUT, _WINOGRAD_TIMEOUT, _RAGGED_TIMEOUT = 60, 20, 60

Values = dict[str, Any]


def write_cpu_cache(build: Path) -> None:
    """Nothing here can fail a conversion: each step is forked, and without a cache workers load the plain graph."""
    graph = next((path for path in (build / SERVED_FILE, build / ONNX_FILE) if path.exists()), None)
    name = cache_folder_name()
    if not name or not graph or graph.stat().st_size not in _CACHED_GRAPH_BYTES or (build / WEIGHTS_FILE).exists():
        return
    folder = build / name
    if not try_forked("Caching the optimised graph", partial(_save, graph, folder), _CACHE_TIMEOUT):
        shutil.rmtree(folder, ignore_errors=True)
        return
    if not try_forked("The Winograd rewrite", partial(_save_winograd, folder), _WINOGRAD_TIMEOUT):
        for each in (WINOGRAD_GRAPH, WINOGRAD_WEIGHTS):
            (folder / each).unlink(missing_ok=True)
    if not try_forked("Cutting the graph into stages", partial(_save_stages, folder), _RAGGED_TIMEOUT):
        (folder / RAGGED_STAGES).unlink(missing_ok=True)


def _save(graph: Path, folder: Path) -> bool:
    """Saves the optimised graph. Returns whether it loads, and answers a synthetic input as the plain graph does."""
    folder.mkdir()
    feed = Sampler(_inputs(folder.parent), []).draw(1)
    plain = graph.read_bytes()
    fastest = with_signed_weights(plain) if has_vnni() else plain
    session = Session(fastest, threads=1, configure=partial(save_to_cache, folder=folder))  # loading writes the cache
    if fastest is not plain:
        del session
        session = Session(plain, threads=1)
    expected = _results(session, feed)
    del plain, fastest, session
    model = onnx.load(folder / CACHED_GRAPH, load_external_data=False)
    _rename_shadowing_values(model.graph, {})
    tie_residuals(model.graph)
    (folder / CACHED_GRAPH).write_bytes(content := model.SerializeToString())
    return _are_same(_results(_open_cached(content, folder), feed), expected)


def _rename_shadowing_values(graph: onnx.GraphProto, outer: Mapping[str, str]) -> None:
    """Renames the results in a body that have a name from an enclosing graph. `outer` has that graph's new names.

    ONNX Runtime's optimisers make names that are unique only within one graph, and it then refuses the saved file.
    """
    given = [value.name for value in graph.input] + [weight.name for weight in graph.initializer]
    names = {**outer, **{name: name for name in given}}
    for name in (name for node in graph.node for name in node.output if name):
        names[name] = f"{outer[name]} inner" if name in outer else name
    for value in chain(graph.output, graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            _rename_shadowing_values(body, names)


def _save_winograd(folder: Path) -> bool:
    """Saves the Winograd graph. Returns whether any layer is faster in it, and its answers are unchanged."""
    model = onnx.load(folder / CACHED_GRAPH, load_external_data=False)
    if not (layers := find_layers(model, folder)):
        return False
    ports = _inputs(folder.parent)
    feed = Sampler(ports, []).draw(1)
    expected, shapes = _results_and_shapes(model, {layer.node.input[0] for layer in layers}, folder, feed)
    if not expected:  # the model rejects the synthetic input, so the rewrite could not be checked
        return False
    is_fixed = all(port.shape is not None and all(type(axis) is int for axis in port.shape[1:]) for port in ports)
    sides = min_sides(layers, shapes if is_fixed else {})
    if not (weights := save_weights((layer for layer, _ in sides), folder)):
        return False
    (folder / WINOGRAD_GRAPH).write_bytes(with_winograd(model, sides, weights))
    at_any_size = with_winograd(model, ((layer, 1) for layer, _ in sides), weights)  # the synthetic input may be small
    return _are_same(_results(_open_cached(at_any_size, folder), feed), expected)


def _save_stages(folder: Path) -> bool:
    """Saves the stages for ragged batches. Returns whether the model has them."""
    model = onnx.load(folder / CACHED_GRAPH, load_external_data=False)
    description = orjson.loads((folder.parent / DESCRIPTION_FILE).read_bytes())
    ports = [TensorSpec.from_json(entry) for entry in description["inputs"]]
    batchable = description.get("batching", {}).get("possible", False)
    if stages := ragged_stages(model, ports, os.open(folder, os.O_RDONLY), batchable=batchable):
        (folder / RAGGED_STAGES).write_bytes(stages_to_bytes(stages))
    return bool(stages)


def _results_and_shapes(model: onnx.ModelProto, names: set[str], folder: Path, feed: Values) -> tuple[Values, Values]:
    """Returns the results, and the shapes of the named intermediate values, which an optimised graph omits."""
    instrumented, shape_outputs = onnx.ModelProto(), {f"{name} shape": name for name in names}
    instrumented.CopyFrom(model)
    for output, name in shape_outputs.items():
        instrumented.graph.node.append(helper.make_node("Shape", [name], [output]))
        instrumented.graph.output.append(helper.make_tensor_value_info(output, onnx.TensorProto.INT64, None))
    results = _results(_open_cached(instrumented.SerializeToString(), folder), feed)
    return results, {name: results.pop(output) for output, name in shape_outputs.items() if output in results}


def _inputs(build: Path) -> list[TensorSpec]:
    entries = orjson.loads((build / DESCRIPTION_FILE).read_bytes())["inputs"]
    return [TensorSpec.from_json(entry) for entry in entries if not entry.get("optional")]


def _open_cached(graph: bytes, folder: Path) -> Session:
    reopen = partial(load_from_cache, folder=os.open(folder, os.O_RDONLY))
    return Session(graph, threads=1, optimise=False, configure=reopen)


def _are_same(got: Values, expected: Values) -> bool:
    is_same = got.keys() == expected.keys() and all(agree(got[name], expected[name]) for name in expected)
    if not is_same:
        logging.getLogger("graphferry").warning("An optimised graph changed a model's answers, and is not cached")
    return is_same


def _results(session: Session, feed: Values) -> Values:
    """Empty if the model rejects the input."""
    try:
        return session.run(feed)
    except GraphferryError:
        return {}
