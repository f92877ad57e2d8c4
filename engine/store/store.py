"""The store: content-addressed, and changed only by atomic renames."""

from __future__ import annotations

import fcntl
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from engine.errors import Code, GraphferryError, excerpt
from engine.store.folder import DESCRIPTION_FILE, ModelFolder, flush
from engine.store.names import ID_PATTERN, NAME_PATTERN, Names
from engine.tensors.ports import Port

FORMAT = 2
"""It only adds to format 1, whose readers would rebuild a model without its `method`."""
_REFERENCE = re.compile(rf"({NAME_PATTERN.pattern})(?::([0-9]{{1,9}}))?")


class StoreError(Exception):
    """The data folder cannot be used."""


@dataclass(frozen=True)
class StoredModel:
    """What inference needs to know. The full description stays on disk."""

    id: str
    build: Path
    runtime: str
    revision: str
    inputs: list[Port]
    outputs: list[Port]

    def description(self) -> dict[str, Any]:
        return dict(orjson.loads((self.build / DESCRIPTION_FILE).read_bytes()))


class Store:
    """One process at a time uses a data folder."""

    def __init__(self, root: Path) -> None:
        self._root = root = root.expanduser().resolve()
        self._models, self._staging = root / "models", root / "staging"
        self._found: dict[str, StoredModel] = {}
        try:
            self._claim()
            shutil.rmtree(self._staging, ignore_errors=True)
            self._staging.mkdir()
            self._models.mkdir(exist_ok=True)
        except OSError as error:
            raise StoreError(
                f"The data folder {root} cannot be used: {error.strerror}. Choose another with --data-dir."
            ) from None
        self._names = Names(root / "names.sqlite")
        for folder in map(self.folder, self.ids()):
            for number in folder.builds()[:-1]:
                shutil.rmtree(folder.build(number))

    def _claim(self) -> None:
        root, marker = self._root, self._root / "format"
        root.mkdir(parents=True, exist_ok=True)
        if not marker.exists() and (self._models.exists() or self._staging.exists()):
            raise StoreError(
                f"{root} has a 'models' or 'staging' folder that is not graphferry's. Choose another --data-dir."
            )
        self._lock = marker.open("a+")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._lock.seek(0)
            if (found := self._lock.read().strip()) not in ("", "1", str(FORMAT)):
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
        self._names.close()
        self._lock.close()

    def ids(self) -> list[str]:
        return sorted(path.name for path in self._models.iterdir() if ID_PATTERN.fullmatch(path.name))

    def has(self, model_id: str) -> bool:
        return self.folder(model_id).path.is_dir()

    def folder(self, model_id: str) -> ModelFolder:
        return ModelFolder(self._models / model_id)

    def names(self, model_id: str) -> list[str]:
        return self._names.of(model_id)

    def find(self, reference: str) -> StoredModel:
        """By id, by name (its newest version), or by `name:version`."""
        if (model := self._found.get(reference)) is None:
            model_id = self._resolve(reference)[2][-1]
            model = self._found[reference] = self._found[model_id] = self._found.get(model_id) or self._read(model_id)
        return model

    def _resolve(self, reference: str) -> tuple[str | None, int | None, list[str]]:
        """The name and version in a reference, and the ids that it covers, oldest first."""
        if ID_PATTERN.fullmatch(reference) and self.has(reference):
            return None, None, [reference]
        remedy = "GET /models lists what is stored, and POST /convert adds to it."
        if (match := _REFERENCE.fullmatch(reference)) and (versions := self._names.versions(match[1])):
            if match[2] is None:
                return match[1], None, list(versions.values())
            if int(match[2]) in versions:
                return match[1], int(match[2]), [versions[int(match[2])]]
            remedy = f"The versions of {match[1]!r} are {', '.join(map(str, versions))}."
        raise GraphferryError(Code.MODEL_NOT_FOUND, f"There is no model {excerpt(reference)}. {remedy}")

    def _read(self, model_id: str) -> StoredModel:
        folder = self.folder(model_id)
        build = folder.build(folder.builds()[-1])
        description = orjson.loads((build / DESCRIPTION_FILE).read_bytes())
        inputs, outputs = ([Port.from_json(entry) for entry in description[side]] for side in ("inputs", "outputs"))
        return StoredModel(model_id, build, description["runtime"], description["revision"], inputs, outputs)

    def stage(self) -> ModelFolder:
        """An empty folder. What is left in it is removed at the next start."""
        return ModelFolder(Path(tempfile.mkdtemp(dir=self._staging)))

    def add(self, model_id: str, staged: ModelFolder) -> None:
        """`staged` is complete, and flushed to disk."""
        staged.path.rename(self.folder(model_id).path)
        flush(self._models)

    def add_build(self, model_id: str, build: Path) -> None:
        """The earlier build stays until the next start, for the requests that still use it."""
        folder = self.folder(model_id)
        build.rename(folder.build(folder.builds()[-1] + 1))
        flush(folder.path)
        self._found.clear()

    def add_name(self, name: str, model_id: str) -> None:
        self._names.add(name, model_id)
        self._found.pop(name, None)

    def delete(self, reference: str) -> list[tuple[StoredModel, ModelFolder]]:
        """Gives each model that went with its last name, and the staging folder that now holds its files."""
        name, version, ids = self._resolve(reference)
        if name is None:
            self._names.drop_model(reference)
        else:
            self._names.drop(name, version)
        gone = [(self.find(model_id), self.stage()) for model_id in dict.fromkeys(ids) if not self._names.of(model_id)]
        for model, bin_folder in gone:
            self.folder(model.id).path.rename(bin_folder.path)
        flush(self._models)
        self._found.clear()
        return gone
