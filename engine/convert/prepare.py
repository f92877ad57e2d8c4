"""The last step of a conversion: saves the model as ONNX Runtime optimises it for this CPU."""

from __future__ import annotations

import os
import shutil
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import onnx
import orjson

from engine.convert.job import run_job
from engine.errors import GraphferryError
from engine.runtimes.onnx_runtime import Session
from engine.runtimes.prepared import (
    PREPARED_GRAPH,
    TILED_GRAPH,
    TILED_WEIGHTS,
    prepared_folder,
    save_prepared,
    use_prepared,
)
from engine.store.folder import DESCRIPTION_FILE, ONNX_FILE, SERVED_FILE, WEIGHTS_FILE, ModelFolder
from engine.tensors.ports import Port
from engine.tune.residuals import tie_residuals
from engine.tune.samples import Sampler, agree
from engine.tune.winograd.layers import Layer, find_layers
from engine.tune.winograd.rewrite import add_tiles
from engine.tune.winograd.trial import least_sides

_SIZES = range(1 << 20, 1 << 30)
"""A smaller model loads at once anyway. A larger one would take too much memory and disk."""
_MOST_SECONDS = 60


def convert_and_prepare(folder: Path, build: Path) -> None:
    """A converter's usual task."""
    run_job(ModelFolder(folder), build)
    prepare(build)


def prepare(build: Path) -> None:
    """In a process of its own, so that nothing here can fail a conversion: workers then load the plain file."""
    graph = next((path for path in (build / SERVED_FILE, build / ONNX_FILE) if path.exists()), None)
    name = prepared_folder()
    if not name or not graph or graph.stat().st_size not in _SIZES or (build / WEIGHTS_FILE).exists():
        return
    try:
        child = os.fork()
    except OSError:
        return
    if child == 0:
        _save(graph, build / name)
    if os.waitpid(child, 0)[1] != 0:
        shutil.rmtree(build / name, ignore_errors=True)


def _save(graph: Path, folder: Path) -> NoReturn:
    """Exits with 0 if the saved copy loads, and answers a made-up input as the plain one does."""
    is_same = False
    try:
        signal.alarm(_MOST_SECONDS)
        folder.mkdir()
        copy = _Copy(graph, folder)
        is_same = copy.save_if_same(PREPARED_GRAPH)
        if is_same and not copy.save_tiled():
            for name in (TILED_GRAPH, TILED_WEIGHTS):
                (folder / name).unlink(missing_ok=True)
    finally:
        os._exit(0 if is_same else 1)


class _Copy:
    def __init__(self, graph: Path, folder: Path) -> None:
        inputs = orjson.loads(graph.with_name(DESCRIPTION_FILE).read_bytes())["inputs"]
        self._ports = [Port.from_json(entry) for entry in inputs if not entry.get("optional")]
        self._feed, self._folder = Sampler(self._ports, []).draw(1), folder
        self._expected = _results(
            Session(graph.read_bytes(), threads=1, configure=partial(save_prepared, folder=folder)), self._feed
        )
        self._reopen = partial(use_prepared, folder=os.open(folder, os.O_RDONLY))
        self._model = onnx.load(folder / PREPARED_GRAPH, load_external_data=False)
        tie_residuals(self._model.graph)

    def save_if_same(self, name: str) -> bool:
        got, expected = self._run(content := self._model.SerializeToString()), self._expected
        if is_same := got.keys() == expected.keys() and all(agree(got[each], expected[each]) for each in expected):
            (self._folder / name).write_bytes(content)
        return is_same

    def save_tiled(self) -> bool:
        with suppress(GraphferryError, OSError, MemoryError):
            layers = list(find_layers(self._model, self._folder))
            if layers and (sides := least_sides(layers, self._fixed_images(layers))):
                add_tiles(self._model, sides, self._folder)
                return self.save_if_same(TILED_GRAPH)
        return False

    def _fixed_images(self, layers: list[Layer]) -> dict[str, Any]:
        """The layers' inputs, if only the batch size is free. The optimised graph has no shapes, so it takes a run."""
        if not all(
            port.shape is not None and all(type(axis) is int for axis in port.shape[1:]) for port in self._ports
        ):
            return {}
        tapped = onnx.ModelProto()
        tapped.CopyFrom(self._model)
        names = {layer.node.input[0] for layer in layers}
        tapped.graph.output.extend(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names
        )
        return self._run(tapped.SerializeToString())

    def _run(self, content: bytes) -> dict[str, Any]:
        return _results(Session(content, threads=1, optimise=False, configure=self._reopen), self._feed)


def _results(session: Session, feed: dict[str, Any]) -> dict[str, Any]:
    """Empty if the model refuses the input."""
    try:
        return session.run(feed)
    except GraphferryError:
        return {}
