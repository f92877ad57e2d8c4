"""A second copy of the names. Unlike a build, they cannot be made again from anything else."""

from __future__ import annotations

import logging
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from engine.store.folder import flush

log = logging.getLogger("graphferry")
NAMES_FILE, COPY_FILE = "names.sqlite", "names-copy.sqlite"
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def save_copy(database: sqlite3.Connection, root: Path) -> None:
    """It is not flushed, since each start writes it again."""
    unfinished = root / f"{COPY_FILE}.new"
    try:
        unfinished.write_bytes(database.serialize())
        unfinished.rename(root / COPY_FILE)
    except OSError:  # an outdated copy would bring back earlier versions
        for path in (unfinished, root / COPY_FILE):
            with suppress(OSError):
                path.unlink()


def recover_names(root: Path) -> None:
    """Sets damaged names aside, and puts the copy in their place."""
    names, copy = root / NAMES_FILE, root / COPY_FILE
    if is_sound(names) or not (copy.exists() or any((root / "models").iterdir())):
        return
    aside = f"{NAMES_FILE}.damaged-{time.time_ns()}"
    for suffix in ("", "-journal"):
        with suppress(FileNotFoundError):
            (root / f"{NAMES_FILE}{suffix}").rename(root / f"{aside}{suffix}")
    if is_sound(copy):
        flush(copy)
        copy.rename(names)
        log.error("%s was damaged or missing. The names were restored from %s.", names, COPY_FILE)
    else:
        log.error(
            "%s is damaged or missing, and has no copy, so all names are lost. Models still answer by id. "
            "Restore a backup, or upload the files again under their names.",
            names,
        )


def is_sound(path: Path) -> bool:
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
