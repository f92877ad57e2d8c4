"""The last step of a conversion: saves the model as ONNX Runtime optimises it for this CPU."""

from __future__ import annotations

import multiprocessing
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from engine.errors import GraphferryError
from engine.processes import begin_child
from engine.runtimes.onnx_runtime import Session
from engine.runtimes.prepared import PREPARED_GRAPH, prepared_folder, save_prepared, use_prepared
from engine.store.folder import DESCRIPTION_FILE, ONNX_FILE, SERVED_FILE, WEIGHTS_FILE
from engine.tensors.ports import Port
from engine.tune.samples import Sampler, agree

_SIZES = range(1 << 20, 1 << 30)
"""A smaller model loads at once anyway. A larger one would take too much memory and disk."""
_MOST_SECONDS = 60


def prepare(build: Path) -> None:
    """In a process of its own, so that nothing here can fail a conversion: workers then load the plain file."""
    graph = next((path for path in (build / SERVED_FILE, build / ONNX_FILE) if path.exists()), None)
    name = prepared_folder()
    if not name or not graph or graph.stat().st_size not in _SIZES or (build / WEIGHTS_FILE).exists():
        return
    child = multiprocessing.get_context("fork").Process(target=_save, args=(graph, build / name))
    with suppress(OSError):
        child.start()
        child.join(_MOST_SECONDS)
        child.kill()
        child.join()
    if child.exitcode != 0:
        shutil.rmtree(build / name, ignore_errors=True)


def _save(graph: Path, folder: Path) -> None:
    """Exits with 0 if the saved copy loads, and answers a made-up input as the plain one does."""
    is_same = False
    try:
        begin_child()
        folder.mkdir()
        inputs = orjson.loads(graph.with_name(DESCRIPTION_FILE).read_bytes())["inputs"]
        feed = Sampler([Port.from_json(entry) for entry in inputs if not entry.get("optional")], []).draw(1)
        expected = _results(
            Session(graph.read_bytes(), threads=1, configure=partial(save_prepared, folder=folder)), feed
        )
        reopen = partial(use_prepared, folder=os.open(folder, os.O_RDONLY))
        got = _results(
            Session((folder / PREPARED_GRAPH).read_bytes(), threads=1, optimise=False, configure=reopen), feed
        )
        is_same = got.keys() == expected.keys() and all(agree(got[name], expected[name]) for name in expected)
    finally:
        os._exit(0 if is_same else 1)


def _results(session: Session, feed: dict[str, Any]) -> dict[str, Any]:
    """Empty if the model refuses the input."""
    try:
        return session.run(feed)
    except GraphferryError:
        return {}
