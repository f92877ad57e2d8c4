"""The one folder that a worker may read. A sandbox cannot be widened later, so models' files are linked into it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from engine.settings import EngineSettings

_REOPENED = ("source", "prepared_folder")
"""The roles that a backend reopens through /proc/self/fd, where Landlock checks the file's real path."""


class SharedDir:
    """It holds hard links, so all workers still map one copy of a model's weights."""

    def __init__(self, settings: EngineSettings) -> None:
        parent = settings.data_dir and settings.data_dir.expanduser().resolve() / "staging"
        try:
            if parent:
                parent.mkdir(parents=True, exist_ok=True)
            self.path = Path(tempfile.mkdtemp(prefix="worker-", dir=parent))
        except OSError:  # a full disk must not keep a worker from restarting
            self.path = Path(tempfile.mkdtemp(prefix="graphferry-worker-"))

    def link(self, instance_id: int, files: Mapping[str, str]) -> list[str]:
        """Links the files that need it, and returns the path at which to open each of `files` for the worker."""
        paths = dict(files)
        for role in files.keys() & _REOPENED:
            original, linked = Path(files[role]), self.path / f"{instance_id}-{role}"
            if not original.is_dir():
                _link(original, linked)
                paths[role] = str(linked)
                continue
            with suppress(OSError):  # without it, the worker loads the plain graph
                linked.mkdir()
                for entry in original.iterdir():
                    _link(entry, linked / entry.name)
                paths[role] = str(linked)
        return list(paths.values())

    def unlink(self, instance_id: int) -> None:
        for role in _REOPENED:
            if (linked := self.path / f"{instance_id}-{role}").is_dir():
                shutil.rmtree(linked)
            else:
                linked.unlink(missing_ok=True)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def _link(original: Path, linked: Path) -> None:
    try:
        os.link(original, linked)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(original, linked)
