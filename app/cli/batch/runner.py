"""Converts several models, and ends with a table of what converted and why the rest did not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from app.cli.errors import FAILURES, CommandError, Exit, as_failure
from app.cli.sources import ModelSource
from app.cli.terminal import Progress, Styled, count, echo, progress, table

_STYLES = {"converted": "green", "failed": "red", "skipped": "yellow"}
_MAX_OTHER_FILES = 10


@dataclass(frozen=True)
class Result:
    source: ModelSource
    model: dict[str, Any] | None = None
    output: Path | None = None
    error: CommandError | None = None

    @property
    def status(self) -> str:
        return "converted" if self.model else "failed" if self.error else "skipped"

    @property
    def reason(self) -> str | None:
        return f"{self.error.code}: {self.error.detail}" if self.error else self.source.skip_reason

    def to_json(self) -> dict[str, Any]:
        return {
            "source": self.source.label,
            "status": self.status,
            "reason": self.reason,
            "output": self.output and str(self.output),
            "model": self.model,
            "error": self.error and self.error.problem,
        }


Convert = Callable[[ModelSource], Result]
Publish = Callable[[Sequence[ModelSource], Convert], list[Result]]
"""Converts and publishes the versions of one Triton model."""


def convert_all(
    sources: Sequence[ModelSource], convert: Callable[[ModelSource, Progress], Result], publish: Publish
) -> list[Result]:
    """One model's failure does not stop the others. A refused key does, as does a server that never answered."""
    numbers = {source.label: place for place, source in enumerate((s for s in sources if not s.skip_reason), 1)}
    tried: list[ModelSource] = []

    def attempt(source: ModelSource) -> Result:
        if source.skip_reason:
            return Result(source)
        tried.append(source)
        try:
            with progress(f"[{numbers[source.label]}/{len(numbers)}] {source.label}") as report:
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


def without_name(model: dict[str, Any], temporary: str) -> dict[str, Any]:
    """A model's JSON without a temporary name, and without the warnings about that name."""
    names = [name for name in model["names"] if not name.startswith(temporary)]
    return model | {"names": names, "warnings": [each for each in model["warnings"] if temporary not in each["detail"]]}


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
    shown = results if others <= _MAX_OTHER_FILES else models
    table([_row(result, stored=stored) for result in shown], ("MODEL", "RESULT", "DETAIL"))
    counts = Counter(result.status for result in models)
    rest = [f"{counts[status]} {status}" for status in ("failed", "skipped") if counts[status]]
    rest += [f"{count(others, 'other file')} passed over"] if others else []
    echo((f"{counts['converted']} of {count(len(models), 'model')} converted", "bold"), "".join(f", {x}" for x in rest))


def _row(result: Result, *, stored: bool) -> list[Styled]:
    status = (result.status, _STYLES[result.status] if result.source.is_model else "dim")
    if not (model := result.model):
        return [result.source.label, status, result.reason or ""]
    targets = [str(result.output)] if result.output else []
    targets += (
        [f"stored as {', '.join(model['names']) or model['id']}"] if stored and not result.source.is_withheld else []
    )
    notes = ["runs on PyTorch"] if model["runtime"] == "torch" else []
    notes += ["the version_policy does not serve it"] if result.source.is_withheld else []
    notes += [f"verification {model['verification']['status']}", *sorted({each["code"] for each in model["warnings"]})]
    return [result.source.label, status, f"{', '.join(targets)} ({', '.join(notes)})"]
