"""Names and their versions. A version's number is never used again."""

from __future__ import annotations

import re
import sqlite3
from pathlib import Path

from engine.errors import Code, GraphferryError, excerpt

ID_PATTERN = re.compile(r"[0-9a-f]{16}")
NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


def check_name(name: str) -> str:
    if not NAME_PATTERN.fullmatch(name) or ID_PATTERN.fullmatch(name):
        raise GraphferryError(
            Code.BAD_REQUEST,
            f"The name {excerpt(name)} cannot be used. A name has up to 128 letters, digits, '.', '_' and '-', "
            "starts with a letter or digit, and is not 16 hexadecimal digits like an id.",
        )
    return name


class Names:
    """A deleted version keeps its row, with no id, so that its number stays taken."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, isolation_level=None)
        self._database.execute("PRAGMA synchronous = EXTRA")  # removing the journal is the commit, so flush that too
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS versions (name TEXT NOT NULL, version INTEGER NOT NULL, "
            "id TEXT, PRIMARY KEY (name, version))"
        )
        self._database.execute("CREATE INDEX IF NOT EXISTS by_id ON versions (id)")

    def close(self) -> None:
        self._database.close()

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

    def drop_model(self, model_id: str) -> None:
        self._database.execute("UPDATE versions SET id = NULL WHERE id = ?", [model_id])
