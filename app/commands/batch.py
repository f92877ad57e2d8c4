"""Converts several models, and ends with a table of what converted and why the rest did not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.commands.failures import CommandError, Exit, from_os_error
from app.commands.sources import Source
from app.commands.terminal import Piece, Progress, count, progress, say, table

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


def convert_all(sources: Sequence[Source], convert: Callable[[Source, Progress], Result]) -> list[Result]:
    """One model's failure does not stop the others. A refused key, or a server that was never there, does."""
    results: list[Result] = []
    total, begun = sum(not source.obstacle for source in sources), 0
    for source in sources:
        if source.obstacle:
            results.append(Result(source))
            continue
        begun += 1
        try:
            with progress(f"[{begun}/{total}] {source.label}") as report:
                result = convert(source, report)
            model = {key: value for key, value in (result.model or {}).items() if key != "graph"}
            results.append(Result(source, model, result.output))
        except CommandError as error:
            if error.exit_code == Exit.KEY or (error.code == "unreachable" and begun == 1):
                raise
            results.append(Result(source, error=error))
        except OSError as error:
            results.append(Result(source, error=from_os_error(error)))
    return results


def exit_code(results: Sequence[Result]) -> Exit:
    if any(result.error and result.error.exit_code == Exit.SERVER for result in results):
        return Exit.SERVER
    return Exit.OK if all(result.model for result in results if result.source.is_model) else Exit.MODEL


def report_all(results: Sequence[Result], *, stored: bool) -> None:
    models = [result for result in results if result.source.is_model]
    others = len(results) - len(models)
    shown = results if others <= _MOST_OTHER_FILES else models
    table([_row(result, stored=stored) for result in shown], ("MODEL", "RESULT", "DETAIL"))
    tally = Counter(result.status for result in models)
    rest = [f"{tally[status]} {status}" for status in ("failed", "skipped") if tally[status]]
    rest += [f"{count(others, 'other file')} passed over"] if others else []
    say((f"{tally['converted']} of {count(len(models), 'model')} converted", "bold"), "".join(f", {x}" for x in rest))


def _row(result: Result, *, stored: bool) -> list[Piece]:
    status = (result.status, _STYLES[result.status] if result.source.is_model else "dim")
    if not (model := result.model):
        return [result.source.label, status, result.reason or ""]
    places = [str(result.output)] if result.output else []
    places += [f"stored as {', '.join(model['names']) or model['id']}"] if stored else []
    notes = ["runs on PyTorch"] if model["runtime"] == "torch" else []
    notes += [f"verification {model['verification']['status']}", *sorted({each["code"] for each in model["warnings"]})]
    return [result.source.label, status, f"{', '.join(places)} ({', '.join(notes)})"]
