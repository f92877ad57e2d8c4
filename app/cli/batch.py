"""Converts several models, and ends with a table of what converted and why the rest did not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from app.cli.errors import CommandError, Exit, from_os_error
from app.cli.files.sources import Source
from app.cli.terminal import Piece, Progress, count, progress, say, table
from engine.errors import GraphferryError

FAILURES = (CommandError, GraphferryError, OSError)
_STYLES = {"converted": "green", "failed": "red", "skipped": "yellow"}
_MOST_OTHER_FILES = 10


@dataclass(frozen=True)
class Result:
    source: Source
    model: dict[str, Any] | None = None
    output: Path | None = None
    error: CommandError | None = None

    @property
    def status(self) -> str:
        return "converted" if self.model else "failed" if self.error else "skipped"

    @property
    def reason(self) -> str | None:
        return f"{self.error.code}: {self.error.detail}" if self.error else self.source.obstacle

    def to_json(self) -> dict[str, Any]:
        return {
            "source": self.source.label,
            "status": self.status,
            "reason": self.reason,
            "output": self.output and str(self.output),
            "model": self.model,
            "error": self.error and self.error.problem,
        }


Convert = Callable[[Source], Result]
Publish = Callable[[Sequence[Source], Convert], list[Result]]
"""Converts the versions of one Triton model."""


def convert_all(
    sources: Sequence[Source], convert: Callable[[Source, Progress], Result], publish: Publish
) -> list[Result]:
    """One model's failure does not stop the others. A refused key, or a server that was never there, does."""
    places = {source.label: place for place, source in enumerate((s for s in sources if not s.obstacle), 1)}
    tried: list[Source] = []

    def attempt(source: Source) -> Result:
        if source.obstacle:
            return Result(source)
        tried.append(source)
        try:
            with progress(f"[{places[source.label]}/{len(places)}] {source.label}") as report:
                result = convert(source, report)
        except FAILURES as error:
            failure = as_failure(error)
            if failure.exit_code == Exit.KEY or (failure.code == "unreachable" and len(tried) == 1):
                raise
            return Result(source, error=failure)
        model = {key: value for key, value in (result.model or {}).items() if key != "graph"}
        return Result(source, model, result.output)

    results: list[Result] = []
    for folder, group in groupby(sources, lambda source: source.version and source.version_of):
        members = list(group)
        results += publish(members, attempt) if folder else map(attempt, members)
    return results


def as_failure(error: CommandError | GraphferryError | OSError) -> CommandError:
    if isinstance(error, GraphferryError):
        return CommandError(Exit.MODEL, error.code, error.detail)
    return from_os_error(error) if isinstance(error, OSError) else error


def exit_code(results: Sequence[Result]) -> Exit:
    if any(result.error and result.error.exit_code == Exit.SERVER for result in results):
        return Exit.SERVER
    needed = [
        result for result in results if result.error or (result.source.is_model and not result.source.is_withheld)
    ]
    return Exit.OK if all(result.model for result in needed) else Exit.MODEL


def report_all(results: Sequence[Result], *, stored: bool) -> None:
    models = [result for result in results if result.source.is_model]
    others = len(results) - len(models)
    shown = results if others <= _MOST_OTHER_FILES else models
    table([_row(result, stored=stored) for result in shown], ("MODEL", "RESULT", "DETAIL"))
    stats = Counter(result.status for result in models)
    rest = [f"{stats[status]} {status}" for status in ("failed", "skipped") if stats[status]]
    rest += [f"{count(others, 'other file')} passed over"] if others else []
    say((f"{stats['converted']} of {count(len(models), 'model')} converted", "bold"), "".join(f", {x}" for x in rest))


def _row(result: Result, *, stored: bool) -> list[Piece]:
    status = (result.status, _STYLES[result.status] if result.source.is_model else "dim")
    if not (model := result.model):
        return [result.source.label, status, result.reason or ""]
    places = [str(result.output)] if result.output else []
    places += (
        [f"stored as {', '.join(model['names']) or model['id']}"] if stored and not result.source.is_withheld else []
    )
    notes = ["runs on PyTorch"] if model["runtime"] == "torch" else []
    notes += ["the version_policy does not serve it"] if result.source.is_withheld else []
    notes += [f"verification {model['verification']['status']}", *sorted({each["code"] for each in model["warnings"]})]
    return [result.source.label, status, f"{', '.join(places)} ({', '.join(notes)})"]
