"""Writes a command's files atomically, and never over one of its inputs."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from app.cli.errors import usage
from engine.store.checksums import file_sha256
from engine.tensors.protobuf import parts

CONFIG_MARK = b"# Written by graphferry."
_HEADER_MARK = b"A model as C++17, written by graphferry."
_ONNX_PRODUCER_FIELD = 2
_DIGEST_ATTRIBUTE = "user.graphferry.sha256"


class Outputs:
    def __init__(self, inputs: Iterable[Path], *, is_chosen: bool = True) -> None:
        """Unless the user has chosen the place, only a file that graphferry wrote is replaced."""
        self._is_chosen = is_chosen
        self._inputs = set(map(_identity, inputs)) - {None}

    def check(self, path: Path) -> None:
        """Raises the error that writing would, so that a command can fail before it does the work."""
        if _identity(path) in self._inputs:
            raise usage(f"{path} is an input, and would be overwritten. Choose another place with -o.")
        if path.is_dir():
            raise usage(f"{path} is a folder. Name a file with -o.")
        nearest = next(filter(Path.exists, (path, *path.absolute().parents)))
        if nearest != path and not nearest.is_dir():
            raise usage(f"{path} cannot be written, because {nearest} is not a folder.")
        if not os.access(nearest, os.W_OK):
            raise usage(f"{path} cannot be written: permission denied. Choose another place with -o.")

    def check_replaceable(self, path: Path, replacement: Path | None = None) -> None:
        if self._is_chosen or not os.path.lexists(path) or _is_ours(path):
            return
        if not (replacement and path.is_file() and file_sha256(path) == file_sha256(replacement)):
            raise usage(
                f"{path} exists, and is not as graphferry wrote it. Move it away, or name a place with -o, "
                "which replaces what is there."
            )

    @contextmanager
    def writing(self, path: Path) -> Iterator[IO[bytes]]:
        self.check(path)
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
            self.check_replaceable(path)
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
            self.check_replaceable(path, unfinished)
            with suppress(OSError, AttributeError):  # not every system has extended attributes
                os.setxattr(unfinished, _DIGEST_ATTRIBUTE, file_sha256(unfinished).encode())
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


def _is_ours(path: Path) -> bool:
    """Judges by the digest in the file's extended attribute or, without one, by the producer that the file names."""
    if not path.is_file():
        return False
    with suppress(OSError, AttributeError):  # not every system has extended attributes
        return os.getxattr(path, _DIGEST_ATTRIBUTE) == file_sha256(path).encode()
    with path.open("rb") as file:
        head = file.read(4096)
    producers = [bytes(part) for part in parts(memoryview(head), _ONNX_PRODUCER_FIELD)]
    return producers[:1] == [b"graphferry"] or head.startswith(CONFIG_MARK) or _HEADER_MARK in head[:200]
