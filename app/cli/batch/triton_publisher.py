"""Converts the versions of a Triton model, and then publishes them together, as Triton loads all of them or none."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from app.cli.batch.runner import Convert, Result, without_name
from app.cli.errors import FAILURES, CommandError, Exit, as_failure
from app.cli.files.outputs import Outputs
from app.cli.sources import ModelSource
from app.cli.triton.config import Version
from app.cli.triton.writing import bind, write_config
from graphferry._uploads import open_model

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
    """Set for gradient models, which the config does not describe. It is appended to the name."""

    def __call__(self, sources: Sequence[ModelSource], convert: Convert) -> list[Result]:
        """Versions are stored under a temporary name, so that those that are not published get deleted with it."""
        name = sources[0].fields.get("name")
        with self.client.temporary_name() if name else nullcontext() as temporary:
            results = [self._convert(source, temporary, convert) for source in sources]
            try:
                self._finish(name, results)
            except FAILURES as error:
                return self._failed(results, as_failure(error))
        return [self._refreshed(result) for result in results] if name else results

    def _convert(self, source: ModelSource, name: str | None, convert: Convert) -> Result:
        if source.is_withheld and not self.outputs:
            return Result(replace(source, skip_reason=source.skip_reason or "The version_policy does not serve it."))
        result = convert(source.named(name))
        model = without_name(result.model, name) if result.model and name else result.model
        return replace(result, source=source, model=model)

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

    def _failed(self, results: Sequence[Result], error: CommandError) -> list[Result]:
        """If files were written, their versions still count as converted, and the error gets a row of its own."""
        if not self.outputs:
            return [Result(result.source, error=error) if result.model else result for result in results]
        source = results[0].source
        whole = replace(source, label=str(source.version_of), version=None, skip_reason=None)
        return [*results, Result(whole, error=error)]

    def _refreshed(self, result: Result) -> Result:
        """Fetches the names and warnings that the model has after publishing."""
        if result.model and not result.source.is_withheld:
            name = result.source.fields["name"] + (self.gradient_suffix or "")
            model = self.client.model(f"{name}:{_version(result).number}")
            return replace(result, model={key: value for key, value in model.items() if key != "graph"})
        return result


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
