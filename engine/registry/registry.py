"""Adds, rebuilds and deletes models, keeping the store, the converters and the pool in step."""

from __future__ import annotations

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary, proxy

from engine.convert.rebuild.attempt import Attempt
from engine.convert.service.converters import Converters
from engine.convert.service.stats import ConversionStats
from engine.errors import Code, GraphferryError
from engine.pool.pool import Pool
from engine.registry.rebuilder import PostponedError, Rebuilder
from engine.store.folder import ONNX_FILE, BuildSpec, ModelFolder, flush_tree
from engine.store.reader import StoredModel
from engine.store.store import Store, discard

log = logging.getLogger("graphferry")
_THE_UPLOADS_FAULT = (
    Code.NOT_A_MODEL, Code.INVALID_MODEL, Code.INPUTS_REQUIRED, Code.INVALID_INPUT, Code.SHAPE_NOT_DYNAMIC,
    Code.VERIFICATION_FAILED, Code.MODEL_FAILED, Code.LIMIT_EXCEEDED, Code.UNSUPPORTED_OP, Code.TOO_LARGE,
)  # fmt: skip
_RETRY_SECONDS = 1


@dataclass
class Turns:
    """Of those who want one model. It lives only while any of them waits or works."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    refusals: dict[bytes, dict[str, Any]] = field(default_factory=dict)
    """By `_fingerprint`, as JSON: the error's traceback would keep this alive."""
    has_converted: bool = False
    """Uploads that waited for that conversion do not count as repeated."""


@dataclass(frozen=True)
class Publication:
    """What a request changes besides adding its model. It is applied last, so that a failure applies none of it."""

    name: str | None = None
    batching: bool | None = None


class ModelRegistry:
    def __init__(self, store: Store, converters: Converters, pool: Pool) -> None:
        self.store, self.converters, self.pool = store, converters, pool
        self.conversions = ConversionStats()
        self.staging = store.staging
        self._rebuilder = Rebuilder(store, converters, pool, self.conversions)
        self._turns: WeakValueDictionary[str, Turns] = WeakValueDictionary()
        self._rebuilds: dict[str, asyncio.Task[None]] = {}

    async def add(self, order: BuildSpec, staged: ModelFolder, publication: Publication) -> StoredModel:
        """Converts a staged upload, unless the store has it already. The same upload twice at once converts once.

        A repeated upload runs the probes that the stored model's verification left out.
        """
        model = self.match(order)
        if not model or self._rebuilder.is_stale(model) or _is_unfinished(model):
            async with self.turn(order.settled().id) as turns:
                await self._renew(order, staged, not turns.has_converted, turns)
                if not (model := self.match(order)):
                    order = await self.convert(order, staged, turns, was_wrong=self.is_taken(order))
                    turns.has_converted = True
                    return await self._store(order, staged, publication)
        await self._rebuilder.restore_upload(order if model.id == order.id else order.settled(), staged)
        return self.publish(model.id, publication)

    async def add_converted(self, order: BuildSpec, staged: ModelFolder, publication: Publication) -> StoredModel:
        """For what `convert` has left in `staged`."""
        async with self.turn(order.settled().id):
            if model := self.match(order):
                return self.publish(model.id, publication)
            return await self._store(order, staged, publication)

    def publish(self, model_id: str, publication: Publication) -> StoredModel:
        """For a model that is stored already. One that has no name yet was stored without, perhaps by a release that
        did not mark that."""
        self.store.find(model_id)  # it may have been deleted meanwhile
        if not publication.name or not self.store.names(model_id):
            self.store.keep(model_id)
        if publication.batching is not None:
            self.store.set_batching(model_id, publication.batching)
        if publication.name:
            self.store.add_name(publication.name, model_id)
        return self.store.find(model_id)

    def is_taken(self, order: BuildSpec) -> bool:
        """Whether a model is stored under it, even one that must not answer."""
        return bool(self._stored(order))

    def _stored(self, order: BuildSpec) -> list[StoredModel]:
        return [self.store.find(each) for each in dict.fromkeys((order.settled().id, order.id)) if self.store.has(each)]

    def match(self, order: BuildSpec) -> StoredModel | None:
        """A model that PyTorch took over is no answer to an order for ONNX."""
        allows_pytorch = order.options.runtime is not None
        return next((m for m in self._stored(order) if not m.withdrawal and (allows_pytorch or not m.fault)), None)

    async def _renew(self, order: BuildSpec, staged: ModelFolder, finish: bool, turns: Turns) -> None:
        if not (old := self.match(order)):
            return
        is_stale = self._rebuilder.is_stale(old)
        if not is_stale and not (finish and _is_unfinished(old)):
            return
        try:
            refusal = await self._rebuilder.rebuild(old, staged.build(1), finish=finish)
        except PostponedError:
            if is_stale:
                raise
            return
        turns.has_converted |= finish
        if refusal and order == order.settled() and self._stored(order) and not self.match(order):
            raise refusal

    async def convert(self, order: BuildSpec, staged: ModelFolder, turns: Turns, *, was_wrong: bool) -> BuildSpec:
        """Builds in `staged`, and stores nothing. Gives the order that the result would be stored under."""
        staged.write_request(order)
        self.store.space.check_room(staged.path)
        await self._convert(staged, turns.refusals, was_wrong=was_wrong)
        return order.settled() if (staged.build(1) / ONNX_FILE).exists() else order

    async def _store(self, order: BuildSpec, staged: ModelFolder, publication: Publication) -> StoredModel:
        if self.store.has(order.id):
            log.info("Model %s gets a new build from an upload, in place of a wrong or damaged one.", order.id)
            await self._rebuilder.restore_upload(order, staged)
            await self._rebuilder.replace(self.store.find(order.id), staged.build(1))
            return self.publish(order.id, publication)
        staged.write_request(order)
        if not publication.name:
            staged.keep.touch()
        if publication.batching is False:
            staged.no_batching.touch()
        await asyncio.to_thread(flush_tree, staged.path)
        self.store.add(order.id, staged, publication.name)
        return self.store.find(order.id)

    @asynccontextmanager
    async def turn(self, model_id: str) -> AsyncIterator[Turns]:
        turns = self._turns.setdefault(model_id, Turns())
        try:
            async with turns.lock:
                yield proxy(turns)
        finally:
            del turns  # an error's traceback may hold this frame, and the caller's, for long

    async def _convert(self, staged: ModelFolder, refusals: dict[bytes, dict[str, Any]], *, was_wrong: bool) -> None:
        """Those who waited with the same upload share its refusal, or each would wait out a time limit in turn."""
        if refusals and (refusal := refusals.get(await asyncio.to_thread(_fingerprint, staged))):
            raise GraphferryError.from_json(refusal)
        try:
            if was_wrong:  # the usual budget could leave out the probe that showed it
                await self._rebuilder.run(Attempt(exhaustive=True), staged, staged.build(1))
            else:
                with self.conversions.counting():
                    await self.converters.run(staged, staged.build(1))
        except GraphferryError as error:
            if error.code in _THE_UPLOADS_FAULT:
                refusals[await asyncio.to_thread(_fingerprint, staged)] = error.to_json()
            raise

    def delete(self, reference: str) -> None:
        for model, remains in self.store.delete(reference):
            self.pool.scheduler.revoke(model.servable)
            self.pool.forget(remains.path, partial(discard, remains))

    async def rebuild_stale(self) -> None:
        """Brings every model that another revision converted up to date, one at a time."""
        for model_id in self.store.ids():
            await self.rebuild_now(model_id)

    def rebuild_now(self, model_id: str) -> asyncio.Task[None]:
        """Starts its rebuild, unless that is under way."""
        if model_id not in self._rebuilds:
            self._rebuilds[model_id] = task = asyncio.create_task(self._rebuild(model_id))
            task.add_done_callback(lambda _: self._rebuilds.pop(model_id))
        return self._rebuilds[model_id]

    def check_changed(self) -> None:
        """Checks each model whose files something has written to. Its requests wait for that."""
        for model_id in filter(self.store.has, self.store.watcher.changed()):
            self.store.set_unchecked(model_id)
            self.rebuild_now(model_id)

    def stop(self) -> None:
        for task in self._rebuilds.values():
            task.cancel()

    async def _rebuild(self, model_id: str) -> None:
        while True:
            try:
                async with self.turn(model_id):
                    if self.store.has(model_id) and self._rebuilder.is_stale(old := self.store.find(model_id)):
                        async with self.staging() as staged:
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


def _is_unfinished(model: StoredModel) -> bool:
    return bool(model.description(graph=False).get("verification", {}).get("unfinished"))


def _fingerprint(staged: ModelFolder) -> bytes:
    """Unlike the id, it covers the values of a one-step inference's inputs, which are the first example."""
    request = staged.request.read_bytes()
    with suppress(FileNotFoundError), staged.example(0).open("rb") as example:
        return request + hashlib.file_digest(example, "sha256").digest()
    return request
