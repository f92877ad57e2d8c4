"""How far a conversion has got. A converter writes it to a file in its build folder, which any process may read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import StrEnum
from pathlib import Path

STAGE_FILE = "stage"
_file: ContextVar[Path | None] = ContextVar("file", default=None)


class Stage(StrEnum):
    """In order, though a conversion may skip some, or go back to try another way."""

    RECOGNISE = "recognise"
    EXPORT = "export"
    LOWER = "lower"
    VERIFY = "verify"
    TUNE = "tune"


@contextmanager
def reporting_to(build: Path) -> Iterator[None]:
    token = _file.set(build / STAGE_FILE)
    try:
        yield
    finally:
        _file.reset(token)
        (build / STAGE_FILE).unlink(missing_ok=True)


def enter(stage: Stage) -> None:
    if file := _file.get():
        file.write_text(stage)


def stage_of(build: Path) -> Stage | None:
    """None before and after the converter's work, and while it rewrites the file."""
    with suppress(OSError, ValueError), (build / STAGE_FILE).open() as file:
        return Stage(file.read(32))
    return None
