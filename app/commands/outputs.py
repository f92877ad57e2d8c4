"""Files that a command writes: whole or not at all, and never over what it reads."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from app.commands.failures import usage


class Outputs:
    def __init__(self, inputs: Iterable[Path]) -> None:
        self._inputs = set(map(_identity, inputs)) - {None}

    def check(self, path: Path) -> None:
        """Raises what writing would, before the work that leads up to it."""
        if _identity(path) in self._inputs:
            raise usage(f"{path} is an input, and would be overwritten. Choose another place with -o.")
        if path.is_dir():
            raise usage(f"{path} is a folder. Name a file with -o.")
        nearest = next(filter(Path.exists, (path, *path.absolute().parents)))
        if nearest != path and not nearest.is_dir():
            raise usage(f"{path} cannot be written, because {nearest} is not a folder.")
        if not os.access(nearest, os.W_OK):
            raise usage(f"{path} cannot be written: permission denied. Choose another place with -o.")

    @contextmanager
    def writing(self, path: Path) -> Iterator[IO[bytes]]:
        self.check(path)
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished = target.with_name(f".graphferry-{secrets.token_hex(8)}")
        try:
            with unfinished.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            unfinished.rename(target)
        except OSError as error:
            raise usage(f"{path} cannot be written: {error.strerror}.") from None
        finally:
            unfinished.unlink(missing_ok=True)


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every link to a file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
