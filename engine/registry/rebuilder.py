"""Rebuilds a stored model. A build that is shown to be wrong stops serving; any other serves until it is replaced.

If the source no longer converts, the fallbacks are, in order: correct the kernels in the earlier graph; if that graph
is wrong beyond correction, run the source in PyTorch; withdraw the model. A build with damaged files is converted again
from the source, or else reported as damaged.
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

from engine.convert.rebuild.attempt import REFUTES, BuildComparison, RebuildAttempt, earlier_file
from engine.convert.revision import revision
from engine.convert.service.converters import Converters
from engine.convert.service.stats import ConversionStats
from engine.errors import Code, GraphferryError
from engine.pool.pool import Pool
from engine.processing.plan import NO_PROCESSING
from engine.store.checksums import damaged_build_file, damaged_upload_file, file_sha256, write_checksums
from engine.store.folder import (
    CHECKSUMS_FILE,
    DESCRIPTION_FILE,
    ONNX_FILE,
    WEIGHTS_FILE,
    BuildSpec,
    ModelFolder,
    Review,
    flush,
    flush_tree,
)
from engine.store.quota import remove_tree
from engine.store.reader import StoredModel, damaged
from engine.store.store import Store
from engine.store.summary import LOST_SUMMARY, UNREADABLE
from engine.tensors.ports import TensorSpec

log = logging.getLogger("graphferry")
_REDUCED_PRECISION = "ONNX Runtime has no kernel for"
"""How the warning `precision_reduced` began in releases that ran such an operator with fewer digits."""
_MAX_CRASHES = 2


class PostponedError(GraphferryError):
    """No converter could do the work just now, which says nothing about the model."""


class _IncompatibleError(GraphferryError):
    """The new build is right, but clients of the earlier one could not use it, or would get other answers."""


class Rebuilder:
    """The caller must hold the model's lock."""

    def __init__(self, store: Store, converters: Converters, pool: Pool, conversions: ConversionStats) -> None:
        self._store, self._converters, self._pool, self._conversions = store, converters, pool, conversions
        self._tried: set[str] = set()
        self._damaged_uploads: set[str] = set()
        self._crashes: Counter[str] = Counter()

    def is_stale(self, model: StoredModel) -> bool:
        """A failed rebuild is retried at each start or, if the model was withdrawn, once by each revision."""
        if model.awaits_review(revision()):
            return True
        is_outdated = model.revision != revision() or model.is_for_other_machine
        return is_outdated and model.id not in self._tried and not model.withdrawal

    async def rebuild(self, old: StoredModel, build: Path, *, finish: bool = False) -> GraphferryError | None:
        """Returns the error if the source did not convert. `finish` runs every probe. `build` is a scratch path."""
        if old.is_unchecked:
            await self._check(old.id, build)
            old = self._store.find(old.id)
            is_unfinished = old.verification.get("unfinished")
            if old.damage or old.is_unchecked or not (self.is_stale(old) or (finish and is_unfinished)):
                return None
        failure = await self._convert(old, build, finish)
        if failure and self._store.has(old.id):
            await self._fall_back(old, build, failure)
        self._tried.add(old.id)
        return None if isinstance(failure, _IncompatibleError) else failure

    async def _check(self, model_id: str, build: Path) -> None:
        """Compares the model's files with their checksums, and repairs a damaged build."""
        store, folder = self._store, self._store.folder(model_id)
        store.watcher.watch(folder.path)
        seen, old = store.writes_seen[model_id], store.find(model_id)
        name = await asyncio.to_thread(damaged_build_file, folder, old.build)
        upload = await asyncio.to_thread(damaged_upload_file, folder)
        if not store.has(model_id) or seen != store.writes_seen[model_id]:
            return
        self._damaged_uploads.discard(model_id)
        if upload:
            self._damaged_uploads.add(model_id)
            log.error("The stored %s of model %s is damaged. Upload the file again to repair it.", upload, model_id)
        if old.summary is LOST_SUMMARY:
            name = DESCRIPTION_FILE
        if not name:
            if not (old.build / CHECKSUMS_FILE).exists():
                with suppress(OSError):
                    await asyncio.to_thread(write_checksums, old.build)
            if seen == store.writes_seen[model_id]:
                store.set_checked(model_id)
            return
        cause = f"Its {name} is not as it was written"
        log.error("Model %s is damaged. %s.", model_id, cause)
        self._pool.scheduler.revoke(old.servable, damaged(f"{cause}."))
        if upload:
            store.set_checked(model_id, f"{cause}." if name == upload else f"{cause}, and neither is its {upload}.")
        elif failure := await self._repair(old, build, cause):
            log.error("Model %s could not be rebuilt, and stays damaged: %r", model_id, failure.detail)
            store.set_checked(model_id, f"{cause}, and it could not be rebuilt. {failure.detail}")

    async def _repair(self, old: StoredModel, build: Path, cause: str) -> GraphferryError | None:
        attempts = [RebuildAttempt(exhaustive=True)] if _is_finished(old.verification) or old.fault else []
        if not old.fault:
            attempts.append(RebuildAttempt())
        elif old.servable.runtime == "torch":
            attempts.append(RebuildAttempt("pytorch", cause=old.fault))
        for attempt in attempts:
            failure = await self._try(old, build, attempt, damage=cause)
            if not failure or not (old.fault or failure.code == Code.LIMIT_EXCEEDED):
                break
        return failure

    async def restore_upload(self, spec: BuildSpec, upload: ModelFolder) -> None:
        """Replaces a damaged source, processing file or request.json with those of a repeated upload."""
        if spec.id not in self._damaged_uploads:
            return
        folder = self._store.folder(spec.id)
        async with self._store.staging() as staged:
            upload.link_upload(staged)
            staged.write_request(spec)
            await asyncio.to_thread(flush_tree, staged.path)
            # For a gradient model, `upload` links to the original model's stored source, which may be damaged too.
            if await asyncio.to_thread(file_sha256, staged.source) == spec.source_sha256:
                with suppress(FileNotFoundError):  # it was deleted meanwhile
                    for path in (staged.source, *staged.processing_files(), staged.request):
                        path.rename(folder.path / path.name)
                    await asyncio.to_thread(flush, folder.path)
                    log.warning("The source of model %s was restored from an upload.", spec.id)
                self._damaged_uploads.discard(spec.id)

    async def _convert(self, old: StoredModel, build: Path, finish: bool) -> GraphferryError | None:
        """A model that was found wrong always gets every probe, since fewer could miss the fault."""
        exhaustive = finish or bool(old.fault) or _is_finished(old.verification)
        failure = await self._try(old, build, RebuildAttempt(exhaustive=exhaustive))
        if failure and failure.code == Code.LIMIT_EXCEEDED and exhaustive and not old.fault and self.is_stale(old):
            return await self._try(old, build, RebuildAttempt())
        return failure

    async def _fall_back(self, old: StoredModel, build: Path, failure: GraphferryError) -> None:
        has_graph, cause = old.servable.runtime != "torch", failure.detail
        is_wrong = bool(failure.extra.pop(REFUTES, False) or old.fault or _has_reduced_precision(old))
        if has_graph and not is_wrong and old.revision != revision():
            if not (refusal := await self._try(old, build, RebuildAttempt("correct", cause=cause))):
                log.warning("Model %s could not be rebuilt, so its earlier graph was corrected: %r", old.id, cause)
                return
            # ONNX Runtime loads the graph, so an operator is unsupported only if its kernel loses digits.
            if refusal.extra.get(REFUTES) or refusal.code == Code.UNSUPPORTED_OP:
                is_wrong, cause = True, refusal.detail
        if (
            is_wrong
            and self._runs_in_pytorch(old)
            and not await self._try(old, build, RebuildAttempt("pytorch", cause=cause))
        ):
            log.warning("Model %s gave wrong answers and could not be rebuilt, so PyTorch runs it: %r", old.id, cause)
            return
        if not self._store.has(old.id):
            return
        await self._store.set_review(old, Review(revision(), cause if is_wrong else None))
        if is_wrong and has_graph and self._store.has(old.id):
            self._pool.scheduler.revoke(old.servable, self._store.find(old.id).withdrawal)
            log.warning("Model %s gives wrong answers and could not be rebuilt, so it is withdrawn: %r", old.id, cause)
        else:
            log.warning("Model %s could not be rebuilt, so its earlier build keeps serving: %r", old.id, cause)

    def _runs_in_pytorch(self, old: StoredModel) -> bool:
        """Ignores the `runtime` option, since a model that converted under `auto` is stored without it."""
        try:
            options = self._store.folder(old.id).read_request()["options"]
        except UNREADABLE:
            return False
        return old.description(graph=False)["source"]["format"] != "onnx" and "gradient" not in options

    async def _try(
        self, old: StoredModel, build: Path, attempt: RebuildAttempt, damage: str = ""
    ) -> GraphferryError | None:
        """Replaces the build, or returns why it could not. With `damage`, the earlier build's files are not used."""
        try:
            reads_upload = attempt.method != "correct" or old.processing != NO_PROCESSING
            if old.id in self._damaged_uploads and reads_upload and not damage:
                return damaged("An uploaded file is not as it was written.")
            await self.run(attempt, self._store.folder(old.id), build, None if damage else old)
            if old.summary is not LOST_SUMMARY:
                _check_compatible(old, orjson.loads((build / DESCRIPTION_FILE).read_bytes()))
            reason = damage or _reason_to_replace(old, BuildComparison.read(build), attempt)
            await self.replace(old, build, attempt.cause if attempt.method == "pytorch" else None)
            log.info("Model %s has a new build: %r", old.id, reason)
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

    async def run(
        self, attempt: RebuildAttempt, upload: ModelFolder, build: Path, old: StoredModel | None = None
    ) -> None:
        """Runs a converter on a staging folder with hard links to the upload and to the earlier build."""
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
        await asyncio.to_thread(Review(revision(), fault).write, build)
        await asyncio.to_thread(flush_tree, build)
        if self._store.has(old.id):
            self._store.add_build(old.id, build)
            self._pool.scheduler.unload(old.servable, for_good=True)
            with suppress(FileNotFoundError):  # it was deleted meanwhile
                await asyncio.to_thread(self._store.cache_summary, old.id)
                await asyncio.to_thread(flush, old.build.parent)


def _reason_to_replace(old: StoredModel, comparison: BuildComparison | None, attempt: RebuildAttempt) -> str:
    if old.fault or _has_reduced_precision(old) or attempt.method != "convert":
        return "the earlier build is wrong"
    if comparison and not comparison.may_replace:
        raise _IncompatibleError(Code.VERIFICATION_FAILED, f"{comparison.detail[:1].upper()}{comparison.detail[1:]}.")
    return comparison.detail if comparison else "one of the builds is the source itself, run by PyTorch"


def _is_finished(verification: Mapping[str, Any]) -> bool:
    """Whether every probe ran. Releases before `unfinished` said in the detail that their time ran out."""
    was_cut_short = verification.get("unfinished") or "for verification ran out" in str(verification.get("detail"))
    return verification.get("status") != "skipped" and not was_cut_short


def _has_reduced_precision(model: StoredModel) -> bool:
    return any(
        each["code"] == "precision_reduced" and each["detail"].startswith(_REDUCED_PRECISION) for each in model.warnings
    )


def _check_compatible(old: StoredModel, new: Mapping[str, Any]) -> None:
    """Clients are written against a model's inputs and outputs, so a rebuild may only add optional ones."""
    for before, entries in ((old.inputs, new["inputs"]), (old.outputs, new["outputs"])):
        after = {(port.name, port.dtype, port.kind) for port in map(TensorSpec.from_json, entries)}
        if lost := [port.name for port in before if (port.name, port.dtype, port.kind) not in after]:
            raise _IncompatibleError(Code.INVALID_MODEL, f"A new build would change {lost[0]!r}.")
    required = {port.name for port in old.inputs if not port.optional}
    if added := [
        entry["name"] for entry in new["inputs"] if not entry.get("optional") and entry["name"] not in required
    ]:
        raise _IncompatibleError(Code.INVALID_MODEL, f"A new build would need the input {added[0]!r}.")
