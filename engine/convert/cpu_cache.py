"""The last step of a conversion: saves the model as ONNX Runtime optimises it for this CPU."""

from __future__ import annotations

import os
import shutil
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import orjson
from onnx import helper

from engine.backends.onnxruntime.optimised_cache import (
    CACHED_GRAPH,
    WINOGRAD_GRAPH,
    WINOGRAD_WEIGHTS,
    cache_folder_name,
    has_vnni,
    load_from_cache,
    save_to_cache,
)
from engine.backends.onnxruntime.session import Session
from engine.convert.build import run_job
from engine.convert.onnx_import.saturation import with_signed_weights
from engine.errors import GraphferryError
from engine.optimise.fusion.residuals import tie_residuals
from engine.optimise.samples import Sampler
from engine.optimise.winograd.layers import find_layers
from engine.optimise.winograd.rewrite import save_weights, with_winograd
from engine.optimise.winograd.trial import min_sides
from engine.store.folder import DESCRIPTION_FILE, ONNX_FILE, SERVED_FILE, WEIGHTS_FILE, ModelFolder
from engine.tensors.compare import agree
from engine.tensors.ports import TensorSpec

_SIZES = range(1 << 20, 1 << 30)
"""A smaller model loads at once anyway. A larger one would take too much memory and disk."""
_MOST_SECONDS, _MOST_TILING_SECONDS = 60, 20

Values = dict[str, Any]


def convert_and_prepare(folder: Path, build: Path) -> None:
    """A converter's usual task."""
    run_job(ModelFolder(folder), build)
    prepare(build)


def prepare(build: Path) -> None:
    """In processes of their own, so that nothing here can fail a conversion: workers then load the plain file."""
    graph = next((path for path in (build / SERVED_FILE, build / ONNX_FILE) if path.exists()), None)
    name = cache_folder_name()
    if not name or not graph or graph.stat().st_size not in _SIZES or (build / WEIGHTS_FILE).exists():
        return
    folder = build / name
    if not _succeeds(partial(_save, graph, folder), _MOST_SECONDS):
        shutil.rmtree(folder, ignore_errors=True)
    elif not _succeeds(partial(_save_tiled, folder), _MOST_TILING_SECONDS):
        for each in (WINOGRAD_GRAPH, WINOGRAD_WEIGHTS):
            (folder / each).unlink(missing_ok=True)


def _succeeds(task: Callable[[], bool], seconds: int) -> bool:
    try:
        child = os.fork()
    except OSError:
        return False
    if child == 0:
        is_done = False
        try:
            signal.alarm(seconds)
            is_done = task()
        finally:
            os._exit(0 if is_done else 1)
    return os.waitpid(child, 0)[1] == 0


def _save(graph: Path, folder: Path) -> bool:
    """Whether the saved copy loads, and answers a made-up input as the plain one does."""
    folder.mkdir()
    feed = Sampler(_inputs(folder.parent), []).draw(1)
    plain = graph.read_bytes()
    quickest = with_signed_weights(plain) if has_vnni() else plain
    expected = _results(Session(quickest, threads=1, configure=partial(save_to_cache, folder=folder)), feed)
    if quickest is not plain:
        expected = _results(Session(plain, threads=1), feed)
    del plain, quickest
    model = onnx.load(folder / CACHED_GRAPH, load_external_data=False)
    tie_residuals(model.graph)
    (folder / CACHED_GRAPH).write_bytes(content := model.SerializeToString())
    return _are_same(_results(_opened(content, folder), feed), expected)


def _save_tiled(folder: Path) -> bool:
    """Whether any layer gains by tiles, and the model answers as before with them."""
    model = onnx.load(folder / CACHED_GRAPH, load_external_data=False)
    if not (layers := find_layers(model, folder)):
        return False
    ports = _inputs(folder.parent)
    feed = Sampler(ports, []).draw(1)
    expected, shapes = _results_and_shapes(model, {layer.node.input[0] for layer in layers}, folder, feed)
    is_fixed = all(port.shape is not None and all(type(axis) is int for axis in port.shape[1:]) for port in ports)
    sides = min_sides(layers, shapes if is_fixed else {})
    if not (weights := save_weights((layer for layer, _ in sides), folder)):
        return False
    (folder / WINOGRAD_GRAPH).write_bytes(with_winograd(model, sides, weights))
    at_any_size = with_winograd(model, ((layer, 1) for layer, _ in sides), weights)  # the made-up input may be small
    return _are_same(_results(_opened(at_any_size, folder), feed), expected)


def _results_and_shapes(model: onnx.ModelProto, names: set[str], folder: Path, feed: Values) -> tuple[Values, Values]:
    """And the shapes of those inner values, which an optimised graph does not state."""
    tapped, taps = onnx.ModelProto(), {f"{name} shape": name for name in names}
    tapped.CopyFrom(model)
    for tap, name in taps.items():
        tapped.graph.node.append(helper.make_node("Shape", [name], [tap]))
        tapped.graph.output.append(helper.make_tensor_value_info(tap, onnx.TensorProto.INT64, None))
    results = _results(_opened(tapped.SerializeToString(), folder), feed)
    return results, {name: results.pop(tap) for tap, name in taps.items() if tap in results}


def _inputs(build: Path) -> list[TensorSpec]:
    entries = orjson.loads((build / DESCRIPTION_FILE).read_bytes())["inputs"]
    return [TensorSpec.from_json(entry) for entry in entries if not entry.get("optional")]


def _opened(graph: bytes, folder: Path) -> Session:
    reopen = partial(load_from_cache, folder=os.open(folder, os.O_RDONLY))
    return Session(graph, threads=1, optimise=False, configure=reopen)


def _are_same(got: Values, expected: Values) -> bool:
    return got.keys() == expected.keys() and all(agree(got[name], expected[name]) for name in expected)


def _results(session: Session, feed: Values) -> Values:
    """Empty if the model refuses the input."""
    try:
        return session.run(feed)
    except GraphferryError:
        return {}
