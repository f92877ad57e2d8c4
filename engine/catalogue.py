"""Adds, rebuilds and deletes models, keeping the store, the converters and the pool in step."""

from __future__ import annotations

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import orjson

from engine.convert.revision import revision
from engine.convert.runner import Converters
from engine.convert.tally import ConversionTally
from engine.errors import Code, GraphferryError
from engine.pool.pool import Pool
from engine.store.folder import DESCRIPTION_FILE, ONNX_FILE, ModelFolder, Order, flush_tree
from engine.store.shelf import StoredModel
from engine.store.space import remove_tree
from engine.store.store import Store
from engine.tensors.ports import Port

log = logging.getLogger("graphferry")
_THE_UPLOADS_FAULT = (
    Code.NOT_A_MODEL, Code.INVALID_MODEL, Code.INPUTS_REQUIRED, Code.INVALID_INPUT, Code.SHAPE_NOT_DYNAMIC,
    Code.VERIFICATION_FAILED, Code.MODEL_FAILED, Code.LIMIT_EXCEEDED, Code.UNSUPPORTED_OP, Code.TOO_LARGE,
)  # fmt: skip


@dataclass
class _Turns:
    """Of those who want one model. It lives only while any of them waits or works."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    refusals: dict[bytes, dict[str, Any]] = field(default_factory=dict)
    """By `_fingerprint`, as JSON: the error's traceback would keep this alive."""


class Catalogue:
    def __init__(self, store: Store, converters: Converters, pool: Pool) -> None:
        self.store, self.converters, self.pool = store, converters, pool
        self.conversions = ConversionTally()
        self._turns: WeakValueDictionary[str, _Turns] = WeakValueDictionary()
        self._failed_rebuilds: set[str] = set()

    @asynccontextmanager
    async def staging(self) -> AsyncIterator[ModelFolder]:
        staged = self.store.stage()
        try:
            yield staged
        finally:
            _discard(staged)

    async def add(self, order: Order, staged: ModelFolder, name: str | None) -> StoredModel:
        """Converts a staged upload, unless the store has it already. The same upload twice at once converts once."""
        settled = order.settled()
        async with self._turn(settled.id) as refusals:
            model_id = settled.id if self.store.has(settled.id) else order.id
            await self._rebuild_if_stale(model_id)
            if not self.store.has(model_id):
                staged.write_request(order)
                self.store.space.check_room(staged.path)
                await self._convert(staged, refusals)
                if (staged.build(1) / ONNX_FILE).exists():
                    model_id = settled.id
                    staged.write_request(settled)
                await asyncio.to_thread(flush_tree, staged.path)
                self.store.add(model_id, staged, name)
            elif name:
                self.store.add_name(name, model_id)
            return self.store.find(model_id)

    @asynccontextmanager
    async def _turn(self, model_id: str) -> AsyncIterator[dict[bytes, dict[str, Any]]]:
        turns = self._turns.setdefault(model_id, _Turns())
        try:
            async with turns.lock:
                yield turns.refusals
        finally:
            del turns  # an error's traceback may hold this frame for long

    async def _convert(self, staged: ModelFolder, refusals: dict[bytes, dict[str, Any]]) -> None:
        """Those who waited with the same upload share its refusal, or each would wait out a time limit in turn."""
        if refusals and (refusal := refusals.get(await asyncio.to_thread(_fingerprint, staged))):
            raise GraphferryError.from_json(refusal)
        try:
            with self.conversions.counting():
                await self.converters.run(staged, staged.build(1))
        except GraphferryError as error:
            if error.code in _THE_UPLOADS_FAULT:
                refusals[await asyncio.to_thread(_fingerprint, staged)] = error.to_json()
            raise

    def delete(self, reference: str) -> None:
        for model, remains in self.store.delete(reference):
            self.pool.scheduler.unload(model.servable, for_good=True)
            self.pool.forget(remains.path, partial(_discard, remains))

    async def rebuild_stale(self) -> None:
        """Brings every model that another revision converted up to date, one at a time."""
        for model_id in self.store.ids():
            async with self._turn(model_id):
                await self._rebuild_if_stale(model_id)
            await asyncio.sleep(0)

    async def _rebuild_if_stale(self, model_id: str) -> None:
        if model_id in self._failed_rebuilds or not self.store.has(model_id):
            return
        try:
            if (old := self.store.find(model_id)).revision == revision():
                return
            async with self.staging() as staged:
                with self.conversions.counting():
                    await self.converters.run(self.store.folder(model_id), staged.build(1))
                new = orjson.loads((staged.build(1) / DESCRIPTION_FILE).read_bytes())
                _check_compatible(old, new)
                _check_as_proven(old.description()["verification"], new["verification"])
                await asyncio.to_thread(flush_tree, staged.path)
                if self.store.has(model_id):
                    self.store.add_build(model_id, staged.build(1))
                    self.pool.scheduler.unload(old.servable, for_good=True)
        except (GraphferryError, OSError) as error:
            if not (isinstance(error, GraphferryError) and error.code == Code.OVERLOADED):
                self._failed_rebuilds.add(model_id)
            log.warning("Model %s could not be rebuilt, so its earlier build keeps serving: %r", model_id, str(error))


def _fingerprint(staged: ModelFolder) -> bytes:
    """Unlike the id, it covers the values of a one-step inference's inputs, which serve as the first example."""
    request = staged.request.read_bytes()
    with suppress(FileNotFoundError), staged.example(0).open("rb") as example:
        return request + hashlib.file_digest(example, "sha256").digest()
    return request


def _check_compatible(old: StoredModel, new: Mapping[str, Any]) -> None:
    """Clients are written against a model's inputs and outputs, so a rebuild may only add optional ones."""
    for before, entries in ((old.inputs, new["inputs"]), (old.outputs, new["outputs"])):
        after = {(port.name, port.dtype, port.kind) for port in map(Port.from_json, entries)}
        if lost := [port.name for port in before if (port.name, port.dtype, port.kind) not in after]:
            raise GraphferryError(Code.INVALID_MODEL, f"The new build would change {lost[0]!r}.")
    required = {port.name for port in old.inputs if not port.optional}
    if added := [
        entry["name"] for entry in new["inputs"] if not entry.get("optional") and entry["name"] not in required
    ]:
        raise GraphferryError(Code.INVALID_MODEL, f"The new build would need the input {added[0]!r}.")


def _check_as_proven(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """On a busy machine, verification may run out of time. The next start tries again."""
    if (old["status"], new["status"]) == ("passed", "partial") and new["runs"] < old["runs"]:
        raise GraphferryError(Code.VERIFICATION_FAILED, f"The new build is less well verified. {new['detail']}")


def _discard(folder: ModelFolder) -> None:
    asyncio.get_running_loop().run_in_executor(None, remove_tree, folder.path)
