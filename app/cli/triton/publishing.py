"""Converts the versions of a Triton model, and then publishes them together, as Triton loads all of them or none."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from app.cli.batch import FAILURES, Convert, Result, as_failure
from app.cli.errors import CommandError, Exit
from app.cli.files.outputs import Outputs
from app.cli.files.sources import Source
from app.cli.files.uploads import open_model
from app.cli.triton.repository import Version
from app.cli.triton.writing import bind, write_config

if TYPE_CHECKING:
    from io import BufferedReader

    from app.cli.client import Client


@dataclass(frozen=True)
class Publisher:
    client: Client
    outputs: Outputs | None = None
    """None if no file is written. A version that the policy leaves out then need not convert."""
    writes_config: bool = False
    gradient_suffix: str | None = None
    """For gradient models, what is added to the name. The config does not describe them."""

    def __call__(self, sources: Sequence[Source], convert: Convert) -> list[Result]:
        """Until they are published, the versions go under a passing name, whose deletion removes what is left over."""
        name, passing = sources[0].fields.get("name"), f"importing-{secrets.token_hex(6)}"
        try:
            results = [self._convert(source, passing if name else None, convert) for source in sources]
            try:
                self._finish(name, results)
            except FAILURES as error:
                return self._failed(results, as_failure(error), passing)
        finally:
            for reference in {passing, passing + (self.gradient_suffix or "")} if name else ():
                with suppress(CommandError):
                    self.client.delete(reference)
        return [self._renewed(result, passing) for result in results] if name else results

    def _convert(self, source: Source, name: str | None, convert: Convert) -> Result:
        if source.is_withheld and not self.outputs:
            return Result(replace(source, obstacle=source.obstacle or "The version_policy does not serve it."))
        return replace(
            convert(replace(source, fields=source.fields | {"name": name}) if name else source), source=source
        )

    def _finish(self, name: str | None, results: Sequence[Result]) -> None:
        served = [result for result in results if not result.source.is_withheld]
        if missing := [result.source.label for result in served if not result.model]:
            if len(missing) == len(served):
                return  # each has its own reason
            detail = f"No version is published, since the version_policy serves {missing[0]}, which did not convert."
            raise CommandError(Exit.MODEL, "invalid_model", detail)
        models = [(_version(result), result.model or {}) for result in served]
        if name:
            withheld = [result for result in results if result.source.is_withheld]
            self.client.import_versions(
                name + (self.gradient_suffix or ""),
                [self._entry(version, model) for version, model in models],
                [{"version": _version(each).number, "sha256": _digest(each.source.path)} for each in withheld],
            )
        if self.writes_config and self.outputs and (place := served[0].output):
            write_config(self.outputs, place.parent.parent, models)

    def _entry(self, version: Version, model: dict[str, Any]) -> dict[str, Any]:
        config = bind(version, model) if self.gradient_suffix is None else None
        return {"version": version.number, "model": model["id"], "config": config and asdict(config)}

    def _failed(self, results: Sequence[Result], error: CommandError, passing: str) -> list[Result]:
        """A version that was written stays converted, and the model gets a row of its own."""
        if not self.outputs:
            return [Result(result.source, error=error) if result.model else result for result in results]
        source = results[0].source
        whole = replace(source, label=str(source.version_of), version=None, obstacle=None)
        return [*(_without(result, passing) for result in results), Result(whole, error=error)]

    def _renewed(self, result: Result, passing: str) -> Result:
        """With the names and warnings that its model has now."""
        if result.model and not result.source.is_withheld:
            name = result.source.fields["name"] + (self.gradient_suffix or "")
            model = self.client.model(f"{name}:{_version(result).number}")
            return replace(result, model={key: value for key, value in model.items() if key != "graph"})
        return _without(result, passing)


def check_not_outdated(client: Client, results: Sequence[Result]) -> None:
    """Raises if a Triton model was not published and its name is stored, since clients would get another network."""
    for result in results:
        source = result.source
        if source.version_of and not (result.model or source.is_withheld or source.is_for_other_backend):
            if result.error and result.error.code == "version_conflict":
                raise CommandError(Exit.MODEL, result.error.code, f"{source.label}: {result.error.detail}")
            name = source.fields["name"]
            if any(each.startswith(f"{name}:") for model in client.get("/models")["models"] for each in model["names"]):
                detail = (
                    f"{source.label}: {result.reason} The stored {name!r} would answer in its place. "
                    "Mend the model, or move its folder out of the repository."
                )
                raise CommandError(Exit.MODEL, result.error.code if result.error else "invalid_model", detail)


def _without(result: Result, passing: str) -> Result:
    if not (model := result.model):
        return result
    names = [name for name in model["names"] if not name.startswith(passing)]
    warnings = [warning for warning in model["warnings"] if passing not in warning["detail"]]
    return replace(result, model=model | {"names": names, "warnings": warnings})


def _version(result: Result) -> Version:
    assert result.source.version
    return result.source.version


def _digest(path: Path | None) -> str | None:
    with suppress(OSError):
        if path:
            with open_model(path) as file:
                file.seek(0)
                return hashlib.file_digest(cast("BufferedReader", file), "sha256").hexdigest()
    return None
