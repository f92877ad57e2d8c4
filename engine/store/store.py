"""The store: content-addressed, and changed only by atomic renames."""

from __future__ import annotations

import asyncio
import fcntl
import sqlite3
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from engine.store.folder import DESCRIPTION_FILE, ModelFolder, Review, flush
from engine.store.names import Content, Import
from engine.store.names_copy import recover_names
from engine.store.quota import Quota, remove_tree
from engine.store.reader import CHANGES_FILE, CHECKS_FOLDER, StoredModel, StoreReader
from engine.store.watcher import Watcher

FORMAT = 3
"""It only adds to formats 1 and 2, whose readers would ignore pinned versions and serve withdrawn builds."""


class StoreError(Exception):
    """The data folder cannot be used."""


class Store(StoreReader):
    """The one process that changes a data folder."""

    def __init__(self, root: Path, limit_mb: int | None = None) -> None:
        root = root.expanduser().resolve()
        self._staging = root / "staging"
        try:
            self._claim(root)
            self._staging.mkdir(exist_ok=True)
            self._sweep()
            (root / "models").mkdir(exist_ok=True)
            with (root / CHANGES_FILE).open("ab") as changes:
                changes.write(bytes(max(0, 8 - changes.tell())))
            recover_names(root)
            super().__init__(root)
            self._names.save_copy()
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
        self.watcher = Watcher()
        self.writes_seen: Counter[str] = Counter()
        """By model. A check counts only if this has not grown meanwhile."""
        for folder in map(self.folder, self.ids()):
            is_whole = folder.builds() and (folder.build(folder.builds()[-1]) / DESCRIPTION_FILE).exists()
            for number in folder.builds()[:-1] if is_whole else ():
                remove_tree(folder.build(number))
        self.space = Quota(root, limit_mb)
        self.space.hold_reserve()

    def _sweep(self) -> None:
        for leftover in self._staging.iterdir():
            if leftover.is_dir() and not leftover.is_symlink():
                remove_tree(leftover)
            else:
                leftover.unlink()

    def _claim(self, root: Path) -> None:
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
        self.watcher.close()
        self._names.close()
        self._lock.close()

    def stage(self) -> ModelFolder:
        """An empty folder. What is left in it is removed at the next start."""
        return ModelFolder(Path(tempfile.mkdtemp(dir=self._staging)))

    @asynccontextmanager
    async def staging(self) -> AsyncIterator[ModelFolder]:
        staged = self.stage()
        try:
            yield staged
        finally:
            discard(staged)

    def add(self, model_id: str, staged: ModelFolder, name: str | None) -> None:
        """`staged` is complete, and flushed to disk. If this fails, the store is as it was."""
        self.space.check_room(staged.path)
        self.space.hold_reserve()
        (self._checks / model_id).unlink(missing_ok=True)
        stored = staged.path.rename(self.folder(model_id).path)
        try:
            flush(self._models)
            if name:
                self.add_name(name, model_id)
        except Exception:
            stored.rename(staged.path)
            self.changes[0] += 1
            raise
        self.space.count(stored, +1)
        self.watcher.watch(stored)

    def add_build(self, model_id: str, build: Path) -> None:
        """The earlier build stays until the next start, for the requests that still use it. The caller flushes.

        The store's limit does not apply, since it would keep a wrong build in place of a right one.
        """
        folder = self.folder(model_id)
        self.space.count(build.rename(folder.build(max(folder.builds(), default=0) + 1)), +1)
        self.watcher.watch(folder.path)
        self.set_checked(model_id)

    def set_unchecked(self, model_id: str) -> None:
        """Requests for the model then wait for `set_checked`."""
        self.writes_seen[model_id] += 1
        (self._checks / model_id).write_bytes(b"")
        self.changes[0] += 1

    def set_checked(self, model_id: str, damage: str | None = None) -> None:
        """This is not flushed, since each start checks again."""
        if damage:
            self.space.release_reserve()
            (self._checks / model_id).write_text(damage, errors="replace")
            self.space.hold_reserve()
        else:
            (self._checks / model_id).unlink(missing_ok=True)
        self.changes[0] += 1

    async def set_review(self, model: StoredModel, review: Review) -> None:
        self.space.release_reserve()  # a full disk must not keep a wrong build serving
        try:
            self.space.count(model.build, -1)
            await asyncio.to_thread(review.write, model.build)
        finally:
            self.space.count(model.build, +1)
            self.changes[0] += 1
            self.space.hold_reserve()

    def add_name(self, name: str, model_id: str) -> None:
        self._names.add(name, model_id)
        self.changes[0] += 1

    def set_default_version(self, name: str, version: int | None) -> None:
        self._names.set_default(name, version)
        self.changes[0] += 1

    def import_versions(
        self,
        name: str,
        served: Mapping[int, Import],
        withheld: Mapping[int, str | None],
        content_of: Callable[[str], Content],
    ) -> None:
        """A model that loses its last name here stays, under its id."""
        self._names.import_versions(name, served, withheld, content_of)
        self.changes[0] += 1

    def set_batching(self, model_id: str, allowed: bool) -> None:
        folder = self.folder(model_id)
        if allowed:
            folder.no_batching.unlink(missing_ok=True)
        else:
            folder.no_batching.touch()
        flush(folder.path)
        self.changes[0] += 1

    def keep(self, model_id: str) -> None:
        """From now on, only its id deletes it."""
        if not (folder := self.folder(model_id)).keep.exists():
            folder.keep.touch()
            flush(folder.path)

    def delete(self, reference: str) -> list[tuple[StoredModel, ModelFolder]]:
        """Gives each model that went with its last name, and the staging folder that now holds its files."""
        name, version, ids = self._resolve(reference)
        self.space.release_reserve()  # the names' journal needs room, and so does the bin
        try:
            if name is None:
                self._names.drop_model(reference)
            else:
                self._names.drop(name, version)
            unwanted = {each for each in ids.values() if name is None or not self.folder(each).keep.exists()}
            gone = [(self.find(each), self.stage()) for each in unwanted if not self._names.of(each)]
            for model, bin_folder in gone:
                self.space.count(self.folder(model.id).path.rename(bin_folder.path), -1)
            flush(self._models)
        finally:
            self.changes[0] += 1
            self.space.hold_reserve()
        return gone


def discard(folder: ModelFolder) -> None:
    asyncio.get_running_loop().run_in_executor(None, remove_tree, folder.path)
