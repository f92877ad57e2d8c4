"""The last step of a conversion: saves the model as ONNX Runtime optimises it for this CPU."""

from __future__ import annotations

import os
import shutil
import signal
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import onnx
import orjson

from engine.convert.job import run_job
from engine.errors import GraphferryError
from engine.runtimes.onnx_runtime import Session
from engine.runtimes.prepared import PREPARED_GRAPH, prepared_folder, save_prepared, use_prepared
from engine.store.folder import DESCRIPTION_FILE, ONNX_FILE, SERVED_FILE, WEIGHTS_FILE, ModelFolder
from engine.tensors.ports import Port
from engine.tune.residuals import tie_residuals
from engine.tune.samples import Sampler, agree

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
        inputs = orjson.loads(graph.with_name(DESCRIPTION_FILE).read_bytes())["inputs"]
        feed = Sampler([Port.from_json(entry) for entry in inputs if not entry.get("optional")], []).draw(1)
        expected = _results(
            Session(graph.read_bytes(), threads=1, configure=partial(save_prepared, folder=folder)), feed
        )
        model = onnx.load(folder / PREPARED_GRAPH, load_external_data=False)
        tie_residuals(model.graph)
        (folder / PREPARED_GRAPH).write_bytes(content := model.SerializeToString())
        reopen = partial(use_prepared, folder=os.open(folder, os.O_RDONLY))
        got = _results(Session(content, threads=1, optimise=False, configure=reopen), feed)
        is_same = got.keys() == expected.keys() and all(agree(got[name], expected[name]) for name in expected)
    finally:
        os._exit(0 if is_same else 1)


def _results(session: Session, feed: dict[str, Any]) -> dict[str, Any]:
    """Empty if the model refuses the input."""
    try:
        return session.run(feed)
    except GraphferryError:
        return {}
