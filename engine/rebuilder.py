"""Rebuilds a stored model. A build that is shown to be wrong stops serving, and any other stays until it is replaced.

Where the source no longer converts, the earlier graph has its kernels corrected. Where that graph is wrong beyond
correction, PyTorch runs the source. Where it cannot, the model is withdrawn.
"""

from __future__ import annotations

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from engine.convert.attempt import REFUTES, Attempt, earlier_file
from engine.convert.revision import revision
from engine.convert.runner import Converters
from engine.convert.tally import ConversionTally
from engine.errors import Code, GraphferryError
from engine.pool.pool import Pool
from engine.store.folder import DESCRIPTION_FILE, ONNX_FILE, WEIGHTS_FILE, ModelFolder, Review, flush_tree
from engine.store.shelf import StoredModel
from engine.store.space import remove_tree
from engine.store.store import Store
from engine.tensors.ports import Port

log = logging.getLogger("graphferry")
_NARROWED = "ONNX Runtime has no kernel for"
"""How the warning `precision_reduced` began in releases that ran such an operator with fewer digits."""
_MAX_CRASHES = 2


class PostponedError(GraphferryError):
    """No converter could do the work just now, which says nothing about the model."""


class _IncompatibleError(GraphferryError):
    """The new build is right, but clients of the earlier one could not use it."""


class Rebuilder:
    """Its caller keeps other work on the same model away."""

    def __init__(self, store: Store, converters: Converters, pool: Pool, conversions: ConversionTally) -> None:
        self._store, self._converters, self._pool, self._conversions = store, converters, pool, conversions
        self._tried: set[str] = set()
        self._crashes: Counter[str] = Counter()

    def is_stale(self, model: StoredModel) -> bool:
        """A build that stayed is tried again at each start, and a withdrawn one by each revision."""
        if model.awaits_review(revision()):
            return True
        return model.revision != revision() and model.id not in self._tried and not model.withdrawal

    async def rebuild(self, old: StoredModel, build: Path, *, finish: bool = False) -> GraphferryError | None:
        """Gives the refusal of its source, if any. `finish` asks for every probe. `build` is a path to work at."""
        failure = await self._convert(old, build, finish)
        if failure and self._store.has(old.id):
            await self._fall_back(old, build, failure)
        self._tried.add(old.id)
        return None if isinstance(failure, _IncompatibleError) else failure

    async def _convert(self, old: StoredModel, build: Path, finish: bool) -> GraphferryError | None:
        """Fewer probes could miss a fault that more have found, so a model with a fault only ever gets all."""
        exhaustive = finish or bool(old.fault) or _is_finished(old.description().get("verification", {}))
        failure = await self._try(old, build, Attempt(exhaustive=exhaustive))
        if failure and failure.code == Code.LIMIT_EXCEEDED and exhaustive and not old.fault and self.is_stale(old):
            return await self._try(old, build, Attempt())
        return failure

    async def _fall_back(self, old: StoredModel, build: Path, failure: GraphferryError) -> None:
        has_graph, cause = old.servable.runtime != "torch", failure.detail
        is_wrong = bool(failure.extra.pop(REFUTES, False) or old.fault or _is_narrowed(old))
        if has_graph and not is_wrong and old.revision != revision():
            if not (refusal := await self._try(old, build, Attempt("correct", cause=cause))):
                log.warning("Model %s could not be rebuilt, so its earlier graph was corrected: %r", old.id, cause)
                return
            # ONNX Runtime loads the graph, so an operator is unsupported only if its kernel loses digits.
            if refusal.extra.get(REFUTES) or refusal.code == Code.UNSUPPORTED_OP:
                is_wrong, cause = True, refusal.detail
        if is_wrong and self._runs_in_pytorch(old) and not await self._try(old, build, Attempt("pytorch", cause=cause)):
            log.warning("Model %s gave wrong answers and could not be rebuilt, so PyTorch runs it: %r", old.id, cause)
            return
        if not self._store.has(old.id):
            return
        self._store.set_review(old, Review(revision(), cause if is_wrong else None))
        if is_wrong and has_graph:
            self._pool.scheduler.revoke(old.servable, self._store.find(old.id).withdrawal)
            log.warning("Model %s gives wrong answers and could not be rebuilt, so it is withdrawn: %r", old.id, cause)
        else:
            log.warning("Model %s could not be rebuilt, so its earlier build keeps serving: %r", old.id, cause)

    def _runs_in_pytorch(self, old: StoredModel) -> bool:
        """A model that converted under `runtime=auto` is stored without that option, so it is not asked for here."""
        options = self._store.folder(old.id).read_request()["options"]
        return old.description()["source"]["format"] != "onnx" and "gradient" not in options

    async def _try(self, old: StoredModel, build: Path, attempt: Attempt) -> GraphferryError | None:
        """Replaces the build, or gives the reason why not."""
        try:
            await self.run(attempt, self._store.folder(old.id), build, old)
            _check_compatible(old, orjson.loads((build / DESCRIPTION_FILE).read_bytes()))
            await self.replace(old, build, attempt.cause if attempt.method == "pytorch" else None)
        except GraphferryError as error:
            failure = error
        except OSError as error:
            failure = GraphferryError(Code.INTERNAL_ERROR, f"The store could not be used: {error.strerror}.")
        else:
            return None
        await asyncio.to_thread(remove_tree, build)
        self._crashes[old.id] += (crashed := failure.code == Code.WORKER_CRASHED)
        is_busy = failure.code in (Code.OVERLOADED, Code.DEVICE_UNAVAILABLE)
        if is_busy or (crashed and self._crashes[old.id] <= _MAX_CRASHES):
            raise PostponedError(failure.code, failure.detail)
        return failure

    async def run(self, attempt: Attempt, upload: ModelFolder, build: Path, old: StoredModel | None = None) -> None:
        """The converter gets a folder of links, which holds all that it needs."""
        async with self._store.staging() as folder:
            upload.link_upload(folder)
            os.link(upload.request, folder.request)
            for path in [old.build / name for name in (DESCRIPTION_FILE, ONNX_FILE, WEIGHTS_FILE)] if old else ():
                with suppress(FileNotFoundError):
                    os.link(path, earlier_file(folder, path.name))
            attempt.write(folder)
            with self._conversions.counting():
                await self._converters.run(folder, build)

    async def replace(self, old: StoredModel, build: Path, fault: str | None = None) -> None:
        Review(revision(), fault).write(build)
        await asyncio.to_thread(flush_tree, build)
        if self._store.has(old.id):
            self._store.add_build(old.id, build)
            self._pool.scheduler.unload(old.servable, for_good=True)


def _is_finished(verification: Mapping[str, Any]) -> bool:
    """Whether every probe ran. Releases before `unfinished` said in the detail that their time ran out."""
    was_cut_short = verification.get("unfinished") or "for verification ran out" in str(verification.get("detail"))
    return verification.get("status") != "skipped" and not was_cut_short


def _is_narrowed(model: StoredModel) -> bool:
    return any(each["code"] == "precision_reduced" and each["detail"].startswith(_NARROWED) for each in model.warnings)


def _check_compatible(old: StoredModel, new: Mapping[str, Any]) -> None:
    """Clients are written against a model's inputs and outputs, so a rebuild may only add optional ones."""
    for before, entries in ((old.inputs, new["inputs"]), (old.outputs, new["outputs"])):
        after = {(port.name, port.dtype, port.kind) for port in map(Port.from_json, entries)}
        if lost := [port.name for port in before if (port.name, port.dtype, port.kind) not in after]:
            raise _IncompatibleError(Code.INVALID_MODEL, f"A new build would change {lost[0]!r}.")
    required = {port.name for port in old.inputs if not port.optional}
    if added := [
        entry["name"] for entry in new["inputs"] if not entry.get("optional") and entry["name"] not in required
    ]:
        raise _IncompatibleError(Code.INVALID_MODEL, f"A new build would need the input {added[0]!r}.")
