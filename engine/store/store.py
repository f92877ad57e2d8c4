"""Changes the store. Models are content-addressed, and appear and disappear by atomic renames."""

from __future__ import annotations

import asyncio
import fcntl
import sqlite3
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from engine.store.folder import DESCRIPTION_FILE, ModelFolder, Review, flush
from engine.store.names import ImportedVersion, Names, NetworkKey, recover_names, save_copy
from engine.store.publication import Publication, given_name, numbered
from engine.store.quota import Quota, remove_tree
from engine.store.reader import CHANGES_FILE, CHECKS_FOLDER, StoredModel, StoreReader, damaged
from engine.store.summary import UNREADABLE, read_summary
from engine.store.watcher import Watcher

FORMAT = 3
"""A superset of formats 1 and 2. Their readers must refuse it: they would ignore pins and serve withdrawn builds."""
_T = TypeVar("_T")


class StoreError(Exception):
    """The data folder cannot be used."""


class Store(StoreReader):
    """Only one process at a time opens a data folder this way.

    Hold `write_lock` around `add`, `publish`, `keep`, `set_batching`, `set_default_version`, `import_versions` and
    `delete`, and around the checks that they depend on. They flush in a thread, and once started cannot be cancelled.
    """

    def __init__(self, root: Path, limit_mb: int | None = None) -> None:
        root = root.expanduser().resolve()
        self._staging = root / "staging"
        try:
            self._lock_folder(root)
            self._staging.mkdir(exist_ok=True)
            self._empty_staging()
            (root / "models").mkdir(exist_ok=True)
            with (root / CHANGES_FILE).open("ab") as changes:
                changes.write(bytes(max(0, 8 - changes.tell())))
            recover_names(root)
            super().__init__(root)
            # SQLite locks readers out while it commits, so the event loop reads the names from a copy in memory.
            self._names_on_disk, self._names = self._names, Names(":memory:")
            self._names.load(self._copy_names())
            self._checks = root / CHECKS_FOLDER
            self._checks.mkdir(exist_ok=True)
            for model_id in self.ids():
                (self._checks / model_id).write_bytes(b"")
            flush(root)
            with suppress(PermissionError):
                flush(root.parent)
        except (OSError, sqlite3.Error) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise StoreError(
                f"The data folder {root} cannot be used: {reason}. Choose another with --data-dir."
            ) from None
        self.watcher, self.write_lock, self._writer = Watcher(), asyncio.Lock(), ThreadPoolExecutor(1)
        self.writes_seen: Counter[str] = Counter()
        """By model id. A check of the model's files counts only if this number did not grow during it."""
        for model_id in self.ids():
            self._clean_up(model_id)
            self.cache_summary(model_id)
        self.quota = Quota(root, limit_mb)
        self.quota.hold_reserve()

    def _clean_up(self, model_id: str) -> None:
        """Removes superseded builds, and the whole model if the server was killed before it got its name."""
        folder = self.folder(model_id)
        if folder.name_pending.exists():
            if not self.names(model_id) and not folder.keep.exists():
                remove_tree(folder.path.rename(self._staging / model_id))
            folder.name_pending.unlink(missing_ok=True)
        for number in folder.builds()[:-1] if (folder.latest_build() / DESCRIPTION_FILE).exists() else ():
            remove_tree(folder.build(number))

    def cache_summary(self, model_id: str) -> None:
        """Parses the model's description now, so that no request has to. It may be called in a thread."""
        with suppress(*UNREADABLE):
            read_summary(self.folder(model_id).latest_build())

    def _empty_staging(self) -> None:
        for leftover in self._staging.iterdir():
            if leftover.is_dir() and not leftover.is_symlink():
                remove_tree(leftover)
            else:
                leftover.unlink()

    def _lock_folder(self, root: Path) -> None:
        marker = root / "format"
        root.mkdir(parents=True, exist_ok=True)
        if not marker.exists() and ((root / "models").exists() or self._staging.exists()):
            raise StoreError(
                f"{root} has a 'models' or 'staging' folder that is not graphferry's. Choose another --data-dir."
            )
        self._lock = marker.open("a+")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._lock.seek(0)
            if (found := self._lock.read().strip()) not in ("", "1", "2", str(FORMAT)):
                raise StoreError(
                    f"{root} has store format {found:.20}, and this version reads format {FORMAT}. Upgrade graphferry."
                )
        except (BlockingIOError, StoreError) as error:
            self._lock.close()
            if isinstance(error, StoreError):
                raise
            raise StoreError(f"Another graphferry is using {root}. Stop it, or choose another --data-dir.") from None
        if found != str(FORMAT):
            self._lock.truncate(0)
            print(FORMAT, file=self._lock, flush=True)
            flush(marker)

    def close(self) -> None:
        self._writer.shutdown()
        self.watcher.close()
        self._names_on_disk.close()
        self._names.close()
        self._lock.close()

    def stage(self) -> ModelFolder:
        """Makes an empty folder in `staging/`. The next start removes it, if nothing else has."""
        return ModelFolder(Path(tempfile.mkdtemp(dir=self._staging)))

    @asynccontextmanager
    async def staging(self) -> AsyncIterator[ModelFolder]:
        staged = self.stage()
        try:
            yield staged
        finally:
            discard(staged)

    async def add(self, model_id: str, staged: ModelFolder, name: str | None) -> None:
        """`staged` must be complete and flushed. If this fails, the store is unchanged."""
        self.quota.check_room(staged.path)
        self.quota.hold_reserve()
        (self._checks / model_id).unlink(missing_ok=True)
        stored = staged.path.rename(self.folder(model_id).path)
        try:
            await asyncio.to_thread(self.cache_summary, model_id)
            await self._flush(self._models)
            if name:
                await self._change_names(Names.add, name, model_id)
        except Exception:
            stored.rename(staged.path)
            self.changes[0] += 1
            raise
        with suppress(OSError):  # it is published, and the next start tries again
            ModelFolder(stored).name_pending.unlink()
        self.quota.count(stored, +1)
        self.watcher.watch(stored)

    async def publish(self, model_id: str, publication: Publication) -> StoredModel:
        """Applies a publication to a model that is stored already."""
        self.find(model_id)  # raises if it has been deleted
        # A model that has no name yet was stored without one, perhaps by a release that did not write `keep`.
        if not publication.name or not self.names(model_id):
            await self.keep(model_id)
        was_batching = not self.folder(model_id).no_batching.exists()
        try:
            if publication.batching is not None:
                await self.set_batching(model_id, publication.batching)
            if name := self.name_to_add(model_id, publication):
                await self._change_names(Names.add, name, model_id)
        except Exception:
            await self.set_batching(model_id, was_batching)
            raise
        return self.find(model_id)

    def name_to_add(self, model_id: str, publication: Publication) -> str | None:
        """With `unique_name` it is the first free name, or None if an earlier upload gave the model one."""
        if not (name := publication.name) or not publication.unique_name or not self.versions(name):
            return name
        if given_name(name, self.names(model_id)):
            return None
        return next(each for each in (numbered(name, n) for n in count(2)) if not self.versions(each))

    def add_build(self, model_id: str, build: Path) -> None:
        """The earlier build stays until the next start, since running requests may use it. The caller flushes.

        The quota does not apply, since it could keep a wrong build from being replaced.
        """
        folder = self.folder(model_id)
        self.quota.count(build.rename(folder.build(max(folder.builds(), default=0) + 1)), +1)
        self.watcher.watch(folder.path)
        self.set_checked(model_id)

    def set_unchecked(self, model_id: str) -> None:
        """Requests for the model then wait for `set_checked`."""
        self.writes_seen[model_id] += 1
        (self._checks / model_id).write_bytes(b"")
        self.changes[0] += 1

    def set_checked(self, model_id: str, damage: str | None = None) -> None:
        """The result is not flushed, since each start checks every model again."""
        if damage:
            self.quota.release_reserve()
            (self._checks / model_id).write_text(damage, errors="replace")
            self.quota.hold_reserve()
        else:
            (self._checks / model_id).unlink(missing_ok=True)
        self.changes[0] += 1

    async def set_review(self, model: StoredModel, review: Review) -> None:
        self.quota.release_reserve()  # a full disk must not keep a wrong build serving
        try:
            self.quota.count(model.build, -1)
            await asyncio.to_thread(review.write, model.build)
        finally:
            self.quota.count(model.build, +1)
            self.changes[0] += 1
            self.quota.hold_reserve()

    async def set_default_version(self, name: str, version: int | None) -> None:
        await self._change_names(Names.set_default, name, version)

    async def import_versions(
        self, name: str, served: Mapping[int, ImportedVersion], withheld: Mapping[int, str | None]
    ) -> None:
        """A model that loses its last name here stays stored under its id."""
        for model_id in {each.id for each in served.values() if not self.names(each.id)}:
            await self.keep(model_id)
        await self._change_names(Names.import_versions, name, served, withheld, self._network_of)

    def _network_of(self, model_id: str) -> NetworkKey:
        try:
            return NetworkKey.of(self.folder(model_id).read_request())
        except UNREADABLE:
            raise damaged(f"The request.json of {model_id} cannot be read.") from None

    async def set_batching(self, model_id: str, allowed: bool) -> None:
        folder = self.folder(model_id)
        if allowed:
            folder.no_batching.unlink(missing_ok=True)
        else:
            folder.no_batching.touch()
        self.changes[0] += 1
        await self._flush(folder.path)

    async def keep(self, model_id: str) -> None:
        """From now on the model can be deleted only by its id, and not by deleting its names."""
        if not (folder := self.folder(model_id)).keep.exists():
            folder.keep.touch()
            await self._flush(folder.path)

    def losses(self, reference: str) -> list[str]:
        """The `name:version` references and the ids that `delete` would remove."""
        name, _, ids = self._resolve(reference)
        if name is None:
            return [*self.names(reference), reference]
        versions = [f"{name}:{version}" for version in ids]
        unkept = (each for each in dict.fromkeys(ids.values()) if not self.folder(each).keep.exists())
        return [*versions, *(each for each in unkept if {*self.names(each)} <= {*versions})]

    async def delete(self, reference: str) -> list[tuple[StoredModel, ModelFolder]]:
        """Returns each model that was removed, with the staging folder that now holds its files."""
        name, version, ids = self._resolve(reference)
        self.quota.release_reserve()  # SQLite's journal and the staging folders need room
        try:
            if name is None:
                await self._change_names(Names.drop_model, reference)
            else:
                await self._change_names(Names.drop, name, version)
            unwanted = {each for each in ids.values() if name is None or not self.folder(each).keep.exists()}
            removed = [(self.find(each), self.stage()) for each in unwanted if self.has(each) and not self.names(each)]
            for model, trash in removed:
                self.quota.count(self.folder(model.id).path.rename(trash.path), -1)
        finally:
            self.changes[0] += 1
            self.quota.hold_reserve()
        await self._flush(self._models)
        return removed

    async def _flush(self, path: Path) -> None:
        await run_uncancelled(self._writer, flush, path)

    async def _change_names(self, change: Callable[..., None], *arguments: Any) -> None:
        def commit() -> bytes:
            with self._names_on_disk.transaction():
                change(self._names_on_disk, *arguments)
            return self._copy_names()

        self._names.load(await run_uncancelled(self._writer, commit))
        self.changes[0] += 1

    def _copy_names(self) -> bytes:
        save_copy(content := self._names_on_disk.serialize(), self.root)
        return content


async def run_uncancelled(executor: Executor, work: Callable[..., _T], *arguments: Any) -> _T:
    """Ignores cancellation: a thread cannot be stopped, and the caller has to report what really happened."""
    future = asyncio.wrap_future(executor.submit(work, *arguments))
    while not future.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([future])
    return future.result()


def discard(folder: ModelFolder) -> None:
    asyncio.get_running_loop().run_in_executor(None, remove_tree, folder.path)
