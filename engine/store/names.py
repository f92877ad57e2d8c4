"""The database of names, their versions and their pins, and a copy of it, since names cannot be rebuilt."""

from __future__ import annotations

import logging
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from engine.errors import Code, GraphferryError, excerpt
from engine.store.folder import flush
from engine.store.publication import NAME_PATTERN
from engine.tensors.triton_config import TritonConfig

ID_PATTERN = re.compile(r"[0-9a-f]{16}")
MAX_VERSION = 10**18 - 1
"""Triton's versions are often timestamps."""
_TABLES = """
CREATE TABLE IF NOT EXISTS versions (
    name TEXT NOT NULL, version INTEGER NOT NULL, id TEXT, PRIMARY KEY (name, version)
);
CREATE INDEX IF NOT EXISTS by_id ON versions (id);
CREATE TABLE IF NOT EXISTS defaults (name TEXT NOT NULL PRIMARY KEY, version INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS imports (
    name TEXT NOT NULL, version INTEGER NOT NULL, sha256 TEXT, options TEXT, config BLOB, PRIMARY KEY (name, version)
);
"""
"""Formats 1 and 2 have only `versions`. In `imports`, a version that has never been served has no sha256."""
log = logging.getLogger("graphferry")
NAMES_FILE, COPY_FILE = "names.sqlite", "names-copy.sqlite"
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class NetworkKey(NamedTuple):
    """Two models are the same network if they share their files and the options that change answers."""

    sha256: str
    options: str

    @classmethod
    def of(cls, request: Mapping[str, Any]) -> NetworkKey:
        changing = ("method", "precision", "gradient", "pooling", "max_tokens")
        options = {k: v for k, v in request["options"].items() if k in changing} | request.get("processing", {})
        return cls(request["sha256"], orjson.dumps(options, option=orjson.OPT_SORT_KEYS).decode())


class ImportedVersion(NamedTuple):
    """A version that comes from a Triton repository."""

    id: str
    config: TritonConfig | None


def check_name(name: str) -> str:
    if not NAME_PATTERN.fullmatch(name) or ID_PATTERN.fullmatch(name):
        raise GraphferryError(
            Code.BAD_REQUEST,
            f"The name {excerpt(name)} cannot be used. A name has up to 128 letters, digits, '.', '_' and '-', "
            "starts with a letter or digit, and is not 16 hexadecimal digits like an id.",
        )
    return name


class Names:
    """Make changes inside `transaction`. A deleted version keeps its row, with no id, so its number is not reused."""

    def __init__(self, path: Path | str) -> None:
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._database.execute("PRAGMA synchronous = EXTRA")  # removing the journal is the commit, so flush that too
        self._database.executescript(f"BEGIN; {_TABLES} COMMIT;")
        self.close, self.serialize = self._database.close, self._database.serialize

    def load(self, content: bytes) -> None:
        """Replaces an in-memory database with what `serialize` gave."""
        self._database.deserialize(content)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._database:  # commits, or rolls back on an error
            self._database.execute("BEGIN IMMEDIATE")
            yield

    def versions(self, name: str) -> dict[int, str]:
        """The id of each version, oldest first."""
        return dict(
            self._database.execute(
                "SELECT version, id FROM versions WHERE name = ? AND id NOT NULL ORDER BY version", [name]
            )
        )

    def of(self, model_id: str) -> list[str]:
        rows = self._database.execute(
            "SELECT name, version FROM versions WHERE id = ? ORDER BY name, version", [model_id]
        )
        return [f"{name}:{version}" for name, version in rows]

    def default(self, name: str) -> int | None:
        """The version that the name is pinned to."""
        row = self._database.execute("SELECT version FROM defaults WHERE name = ?", [name]).fetchone()
        return row[0] if row else None

    def current(self, name: str) -> tuple[int, str] | None:
        """The version and id that the bare name means. One query, so that another process's change cannot split it."""
        row: tuple[int, str] | None = self._database.execute(
            "SELECT version, id FROM versions LEFT JOIN defaults USING (name, version) WHERE name = ? AND id NOT NULL "
            "ORDER BY defaults.version IS NULL, version DESC",
            [name],
        ).fetchone()
        return row

    def config(self, name: str, version: int) -> TritonConfig | None:
        row = self._database.execute(
            "SELECT config FROM imports WHERE name = ? AND version = ? AND config NOT NULL", [name, version]
        ).fetchone()
        return TritonConfig.from_json(orjson.loads(row[0])) if row else None

    def set_default(self, name: str, version: int | None) -> None:
        if version is None:
            self._database.execute("DELETE FROM defaults WHERE name = ?", [name])
        else:
            self._database.execute("REPLACE INTO defaults VALUES (?, ?)", [name, version])

    def add(self, name: str, model_id: str) -> None:
        if list(self.versions(name).values())[-1:] != [model_id]:
            self._database.execute(
                "INSERT INTO versions SELECT :name, coalesce(max(version), 0) + 1, :id "
                "FROM versions WHERE name = :name",
                {"name": name, "id": model_id},
            )

    def drop(self, name: str, version: int | None) -> None:
        self._database.execute(
            "UPDATE versions SET id = NULL WHERE name = ? AND version = coalesce(?, version)", [name, version]
        )
        self._check_defaults()

    def drop_model(self, model_id: str) -> None:
        self._database.execute("UPDATE versions SET id = NULL WHERE id = ?", [model_id])
        self._check_defaults()

    def import_versions(
        self,
        name: str,
        served: Mapping[int, ImportedVersion],
        withheld: Mapping[int, str | None],
        network_of: Callable[[str], NetworkKey],
    ) -> None:
        """`served` replaces the versions of earlier imports.

        `withheld` has the versions that the repository holds but does not serve, with their digests where known.
        """
        contents = {version: network_of(each.id) for version, each in served.items()}
        execute, live = self._database.execute, self.versions(name)
        rows = execute("SELECT version, sha256, options FROM imports WHERE name = ?", [name])
        imported = {version: NetworkKey(sha256, options) if sha256 else None for version, sha256, options in rows}
        if live:
            used = [version for (version,) in execute("SELECT version FROM versions WHERE name = ?", [name])]
            for version in used:
                old = network_of(live[version]) if version in live else imported.get(version)
                is_reserved = version in imported and old is None
                if version in served:
                    is_taken = old != contents[version] and not is_reserved
                elif version in withheld:
                    is_taken = version in live and old is not None and withheld[version] not in (None, old.sha256)
                else:
                    is_taken = not imported and version in live and version > max(served)  # it would be the default
                if is_taken:
                    raise _taken(name, version)
        else:  # a name whose versions were all deleted starts afresh
            execute("DELETE FROM imports WHERE name = ?", [name])
        for version in {*imported, *withheld} - {*served}:
            execute("REPLACE INTO versions VALUES (?, ?, NULL)", [name, version])
            served_before = network_of(live[version]) if version in live else (None, None)
            execute("INSERT OR IGNORE INTO imports VALUES (?, ?, ?, ?, NULL)", [name, version, *served_before])
        for version, (model_id, config) in served.items():
            text = orjson.dumps(config) if config else None
            execute("REPLACE INTO versions VALUES (?, ?, ?)", [name, version, model_id])
            execute("REPLACE INTO imports VALUES (?, ?, ?, ?, ?)", [name, version, *contents[version], text])
        if self.default(name) not in self.versions(name):
            self.set_default(name, None)

    def _check_defaults(self) -> None:
        """A pinned version may only be deleted last, or the bare name would silently move to another network."""
        rows = self._database.execute(
            "SELECT name, version FROM defaults JOIN versions USING (name, version) WHERE id IS NULL"
        )
        for name, version in rows.fetchall():
            if self.versions(name):
                raise GraphferryError(
                    Code.VERSION_CONFLICT,
                    f"{name}:{version} is the default_version of {name!r}. Pin another version or null with "
                    f"PATCH /models/{name}, and then delete it.",
                )
            self.set_default(name, None)


def _taken(name: str, version: int) -> GraphferryError:
    return GraphferryError(
        Code.VERSION_CONFLICT,
        f"Version {version} of {name!r} is taken by other content, so nothing was changed. Give the new model a higher "
        f"number, or delete the whole name first: graphferry models --delete {name}",
    )


def save_copy(content: bytes, root: Path) -> None:
    """The copy is not flushed, since each start writes it again."""
    unfinished = root / f"{COPY_FILE}.new"
    try:
        unfinished.write_bytes(content)
        unfinished.rename(root / COPY_FILE)
    except OSError:  # an outdated copy would bring back earlier versions
        for path in (unfinished, root / COPY_FILE):
            with suppress(OSError):
                path.unlink()


def recover_names(root: Path) -> None:
    """If the database is damaged or missing, renames it and puts the copy in its place."""
    names, copy = root / NAMES_FILE, root / COPY_FILE
    if is_intact(names) or not (copy.exists() or any((root / "models").iterdir())):
        return
    aside = f"{NAMES_FILE}.damaged-{time.time_ns()}"
    for suffix in ("", "-journal"):
        with suppress(FileNotFoundError):
            (root / f"{NAMES_FILE}{suffix}").rename(root / f"{aside}{suffix}")
    if is_intact(copy):
        flush(copy)
        copy.rename(names)
        log.error("%s was damaged or missing. The names were restored from %s.", names, COPY_FILE)
    else:
        log.error(
            "%s is damaged or missing, and has no copy, so all names are lost. Models still answer by id. "
            "Restore a backup, or upload the files again under their names.",
            names,
        )


def is_intact(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with closing(sqlite3.connect(path)) as database:
            database.execute("SELECT name, version, id FROM versions").fetchall()
            return bool(database.execute("PRAGMA integrity_check").fetchall() == [("ok",)])
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGE:
            raise
        return False
