"""The one folder that a worker may read. A confined process cannot be granted more later, so files come to it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from engine.settings import EngineSettings

_REOPENED = ("source", "prepared_folder")
"""The roles that a runtime opens again through /proc/self/fd, which Landlock judges by the file's own path."""


class SharedDir:
    """It holds hard links, so all workers still map one copy of a model's weights."""

    def __init__(self, settings: EngineSettings) -> None:
        parent = settings.data_dir and settings.data_dir.expanduser().resolve() / "staging"
        try:
            if parent:
                parent.mkdir(parents=True, exist_ok=True)
            self.path = Path(tempfile.mkdtemp(prefix="worker-", dir=parent))
        except OSError:  # a full disk must not keep a worker from returning
            self.path = Path(tempfile.mkdtemp(prefix="graphferry-worker-"))

    def lend(self, session: int, files: Mapping[str, str]) -> list[str]:
        """The path at which to open each of `files` for the worker."""
        paths = dict(files)
        for role in files.keys() & _REOPENED:
            original, lent = Path(files[role]), self.path / f"{session}-{role}"
            if not original.is_dir():
                _link(original, lent)
                paths[role] = str(lent)
                continue
            with suppress(OSError):  # without it, the worker loads the plain graph
                lent.mkdir()
                for entry in original.iterdir():
                    _link(entry, lent / entry.name)
                paths[role] = str(lent)
        return list(paths.values())

    def take_back(self, session: int) -> None:
        for role in _REOPENED:
            if (lent := self.path / f"{session}-{role}").is_dir():
                shutil.rmtree(lent)
            else:
                lent.unlink(missing_ok=True)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def _link(original: Path, lent: Path) -> None:
    try:
        os.link(original, lent)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(original, lent)
