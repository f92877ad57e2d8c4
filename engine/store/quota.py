"""Limits the store's disk use, and keeps a reserve file whose removal makes room to delete models on a full disk."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from engine.errors import Code, GraphferryError

_RESERVE_BYTES = 1 << 18


class Quota:
    def __init__(self, root: Path, limit_mb: int | None) -> None:
        self._reserve, self._limit_mb = root / "reserve", limit_mb
        self._used = size_of(root / "models") if limit_mb else 0

    def check_room(self, folder: Path) -> None:
        if self._limit_mb and self._used + size_of(folder) > self._limit_mb << 20:
            raise GraphferryError(
                Code.STORE_FULL,
                f"The store holds {self._used / 2**20:,.0f} MiB, and this model would take it past its limit of "
                f"{self._limit_mb} MiB. Delete models, or raise --max-store-mb.",
            )

    def count(self, folder: Path, sign: int) -> None:
        if self._limit_mb:
            self._used += sign * size_of(folder)

    def hold_reserve(self) -> None:
        """Fills the reserve as far as there is room, with random bytes, which a file system cannot compress."""
        with suppress(OSError), self._reserve.open("ab") as file:
            file.write(os.urandom(max(0, _RESERVE_BYTES - file.tell())))

    def release_reserve(self) -> None:
        self._reserve.unlink(missing_ok=True)


def size_of(folder: Path) -> int:
    return sum(status.st_size for path in folder.rglob("*") if stat.S_ISREG((status := path.lstat()).st_mode))


def remove_tree(folder: Path) -> None:
    """Unlike `shutil.rmtree`, it copes with what a converter could leave: any depth, and any permissions."""
    pending = [folder]
    with suppress(OSError):  # the next start removes what is left
        while pending:
            current = pending.pop()
            with os.scandir(current) as found:
                entries = list(found)
            for entry in entries:
                path = Path(entry.path)
                if entry.is_dir(follow_symlinks=False):
                    path.chmod(stat.S_IRWXU)
                    pending.append(path if current == folder else path.rename(folder / uuid4().hex))
                else:
                    path.unlink()
            if current != folder:
                current.rmdir()
        folder.rmdir()
