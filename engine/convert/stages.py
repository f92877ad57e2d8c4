"""Reports a conversion's progress. The converter writes its stage to a file in its build folder for others to read."""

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

    DETECT = "recognise"
    IMPORT = "export"
    LOWER = "lower"
    VERIFY = "verify"
    OPTIMISE = "tune"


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
    """None before and after the conversion, and while the converter rewrites the file."""
    with suppress(OSError, ValueError), (build / STAGE_FILE).open() as file:
        return Stage(file.read(32))
    return None
