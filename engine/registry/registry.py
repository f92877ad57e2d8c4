"""Adds, rebuilds and deletes models, keeping the store, the converters and the pool consistent."""

from __future__ import annotations

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary, proxy

from engine.convert.rebuild.attempt import RebuildAttempt
from engine.convert.service.converters import Converters
from engine.convert.service.stats import ConversionStats
from engine.errors import Code, GraphferryError
from engine.pool.pool import Pool
from engine.registry.rebuilder import PostponedError, Rebuilder
from engine.store.folder import ONNX_FILE, BuildSpec, ModelFolder, flush_tree
from engine.store.publication import Publication
from engine.store.reader import StoredModel
from engine.store.store import Store, discard

log = logging.getLogger("graphferry")
BeforePublishing = Callable[[str], Awaitable[None]]
"""Called with a model's id just before the store publishes it."""
_CAUSED_BY_THE_UPLOAD = (
    Code.NOT_A_MODEL, Code.INVALID_MODEL, Code.INPUTS_REQUIRED, Code.INVALID_INPUT, Code.SHAPE_NOT_DYNAMIC,
    Code.VERIFICATION_FAILED, Code.MODEL_FAILED, Code.LIMIT_EXCEEDED, Code.UNSUPPORTED_OP, Code.TOO_LARGE,
)  # fmt: skip
_RETRY_SECONDS = 1


@dataclass
class ModelLock:
    """Serialises work on one model, and passes results on to the waiters. It exists only while it is in use."""

    mutex: asyncio.Lock = field(default_factory=asyncio.Lock)
    errors: dict[bytes, dict[str, Any]] = field(default_factory=dict)
    """Conversion errors by `_fingerprint`. They are kept as JSON, since a traceback would keep this object alive."""
    has_converted: bool = False
    """An upload that only waited for that conversion does not count as a repeated upload."""


class ModelRegistry:
    def __init__(self, store: Store, converters: Converters, pool: Pool) -> None:
        self.store, self.converters, self.pool = store, converters, pool
        self.conversions = ConversionStats()
        self._rebuilder = Rebuilder(store, converters, pool, self.conversions)
        self._locks: WeakValueDictionary[str, ModelLock] = WeakValueDictionary()
        self._rebuilds: dict[str, asyncio.Task[None]] = {}

    async def add(
        self, spec: BuildSpec, staged: ModelFolder, publication: Publication, before: BeforePublishing | None = None
    ) -> StoredModel:
        """Converts a staged upload, unless the store has it already. Identical concurrent uploads convert once.

        A repeated upload runs the probes that the stored model's verification left out.
        """
        model = self.match(spec)
        is_final = model and not self._rebuilder.is_stale(model) and not model.verification.get("unfinished")
        if is_final and (model := await self._publish_match(spec, staged, publication, before)):
            return model
        async with self.lock(spec.canonical().id) as lock:
            await self._update_match(spec, staged, lock)
            if model := await self._publish_match(spec, staged, publication, before):
                return model
            spec = await self.convert(spec, staged, lock, was_wrong=self.is_stored(spec))
            lock.has_converted = True
            return await self._store(spec, staged, publication, before)

    async def add_converted(self, spec: BuildSpec, staged: ModelFolder, publication: Publication) -> StoredModel:
        """Stores the build that `convert` left in `staged`, unless another request has stored the model meanwhile."""
        async with self.lock(spec.canonical().id):
            model = await self._publish_match(spec, staged, publication, None)
            return model or await self._store(spec, staged, publication, None)

    def is_stored(self, spec: BuildSpec) -> bool:
        """True for a withdrawn or damaged model too."""
        return bool(self._stored(spec))

    def _stored(self, spec: BuildSpec) -> list[StoredModel]:
        """A graph that refuses inputs that PyTorch takes does not count where PyTorch could run the model."""
        found = [
            self.store.find(each) for each in dict.fromkeys((spec.canonical().id, spec.id)) if self.store.has(each)
        ]
        return [model for model in found if not (spec.options.may_fall_back and model.is_restricted)]

    def match(self, spec: BuildSpec) -> StoredModel | None:
        """The usable stored model. One that has fallen back to PyTorch does not match a request for ONNX."""
        allows_pytorch = spec.options.runtime is not None
        return next((m for m in self._stored(spec) if not m.withdrawal and (allows_pytorch or not m.fault)), None)

    async def _publish_match(
        self, spec: BuildSpec, staged: ModelFolder, publication: Publication, before: BeforePublishing | None
    ) -> StoredModel | None:
        """None if no stored model matches, or if it is deleted before it can be published."""
        if not (model := self.match(spec)):
            return None
        await self._rebuilder.restore_upload(spec if model.id == spec.id else spec.canonical(), staged)
        if before:
            await before(model.id)
        async with self.store.write_lock:
            return await self.store.publish(model.id, publication) if self.store.has(model.id) else None

    async def _update_match(self, spec: BuildSpec, staged: ModelFolder, lock: ModelLock) -> None:
        """Rebuilds the matching model if it is stale, or if its verification is unfinished."""
        if not (old := self.match(spec)):
            return
        is_stale, finish = self._rebuilder.is_stale(old), not lock.has_converted
        if not is_stale and not (finish and old.verification.get("unfinished")):
            return
        try:
            error = await self._rebuilder.rebuild(old, staged.build(1), finish=finish)
        except PostponedError:
            if is_stale:
                raise
            return
        lock.has_converted = True
        if error and spec == spec.canonical() and self.is_stored(spec) and not self.match(spec):
            raise error

    async def convert(self, spec: BuildSpec, staged: ModelFolder, lock: ModelLock, *, was_wrong: bool) -> BuildSpec:
        """Builds in `staged`, and stores nothing. Returns the spec to store the result under.

        Requests that waited with the same upload share its error. Otherwise each would run into a time limit in turn.
        """
        staged.write_request(spec)
        self.store.quota.check_room(staged.path)
        if lock.errors and (shared := lock.errors.get(await asyncio.to_thread(_fingerprint, staged))):
            raise GraphferryError.from_json(shared)
        try:
            if was_wrong:  # the usual budget could leave out the probe that found the stored build wrong
                await self._rebuilder.run(RebuildAttempt(exhaustive=True), staged, staged.build(1))
            else:
                with self.conversions.counting():
                    await self.converters.run(staged, staged.build(1))
        except GraphferryError as error:
            if error.code in _CAUSED_BY_THE_UPLOAD:
                lock.errors[await asyncio.to_thread(_fingerprint, staged)] = error.to_json()
            raise
        return spec.canonical() if (staged.build(1) / ONNX_FILE).exists() else spec

    async def _store(
        self, spec: BuildSpec, staged: ModelFolder, publication: Publication, before: BeforePublishing | None
    ) -> StoredModel:
        if is_replacement := self.store.has(spec.id):
            log.info("Model %s gets a new build from an upload, in place of a wrong or damaged one.", spec.id)
            await self._rebuilder.restore_upload(spec, staged)
            await self._rebuilder.replace(self.store.find(spec.id), staged.build(1))
        else:
            staged.write_request(spec)
            (staged.name_pending if publication.name else staged.keep).touch()
            if publication.batching is False:
                staged.no_batching.touch()
            await asyncio.to_thread(flush_tree, staged.path)
        if before:
            await before(spec.id)
        async with self.store.write_lock:
            if is_replacement:
                return await self.store.publish(spec.id, publication)
            await self.store.add(spec.id, staged, self.store.name_to_add(spec.id, publication))
            return self.store.find(spec.id)

    @asynccontextmanager
    async def lock(self, key: str) -> AsyncIterator[ModelLock]:
        lock = self._locks.setdefault(key, ModelLock())
        try:
            async with lock.mutex:
                yield proxy(lock)
        finally:
            del lock  # a traceback can keep this frame and the caller's alive, and they must not keep the lock

    async def delete(self, reference: str, only: Collection[str] | None = None) -> None:
        """With `only`, it deletes nothing unless that lists every `name:version` and id that would go."""
        async with self.store.write_lock:
            if only is not None and (others := [each for each in self.store.losses(reference) if each not in only]):
                detail = f"That would also delete {', '.join(others)}, so nothing was deleted. Look again, and retry."
                raise GraphferryError(Code.VERSION_CONFLICT, detail)
            for model, trash in await self.store.delete(reference):
                self.pool.scheduler.revoke(model.servable)
                self.pool.forget(trash.path, partial(discard, trash))

    async def rebuild_stale(self) -> None:
        """Checks every model, and rebuilds those of other converter revisions, one at a time."""
        for model_id in self.store.ids():
            await self.rebuild_now(model_id)

    def rebuild_now(self, model_id: str) -> asyncio.Task[None]:
        """Starts the model's check and rebuild, unless they are running."""
        if model_id not in self._rebuilds:
            self._rebuilds[model_id] = task = asyncio.create_task(self._rebuild(model_id))
            task.add_done_callback(lambda _: self._rebuilds.pop(model_id))
        return self._rebuilds[model_id]

    def check_changed(self) -> None:
        """Checks each model whose files have been written to. Its requests wait for the check."""
        for model_id in filter(self.store.has, self.store.watcher.changed()):
            self.store.set_unchecked(model_id)
            self.rebuild_now(model_id)

    def stop(self) -> None:
        for task in self._rebuilds.values():
            task.cancel()

    async def _rebuild(self, model_id: str) -> None:
        while True:
            try:
                async with self.lock(model_id):
                    await asyncio.to_thread(self.store.cache_summary, model_id)
                    if self.store.has(model_id) and self._rebuilder.is_stale(old := self.store.find(model_id)):
                        async with self.store.staging() as staged:
                            await self._rebuilder.rebuild(old, staged.build(1))
                if self.store.has(model_id) and self.store.find(model_id).is_unchecked:
                    raise PostponedError(Code.OVERLOADED, "Its files changed during the check.")
            except PostponedError:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            except (GraphferryError, OSError) as error:
                log.warning("The rebuild of model %s could not be recorded: %r", model_id, str(error))
                await asyncio.sleep(_RETRY_SECONDS)
            return


def _fingerprint(staged: ModelFolder) -> bytes:
    """Unlike the id, it covers the input values of a one-step inference, which are staged as the first example."""
    request = staged.request.read_bytes()
    with suppress(FileNotFoundError), staged.example(0).open("rb") as example:
        return request + hashlib.file_digest(example, "sha256").digest()
    return request
