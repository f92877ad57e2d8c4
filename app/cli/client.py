"""The HTTP API, as the commands use it, on the Python API's connection."""

from __future__ import annotations

import io
import secrets
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, TypeVar

from app.cli.errors import CommandError, as_command_errors
from app.cli.sources import ModelSource
from app.cli.terminal import Progress, echo
from graphferry._http import BlockingConnection, finish, model_path
from graphferry._uploads import open_model

_T = TypeVar("_T")
_STAGES = {
    "recognise": "reading the file",
    "export": "loading the model",
    "lower": "converting",
    "verify": "verifying",
    "tune": "tuning",
}


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        self.key = (key or "").partition(",")[0].strip()  # a server's GRAPHFERRY_API_KEY may list several
        with as_command_errors():
            self._connection = BlockingConnection(url, self.key)
        self.url = self._connection.url

    def close(self) -> None:
        _finish(self._connection.close())

    def get(self, path: str) -> dict[str, Any]:
        return self._json("GET", path)

    def model(self, reference: str) -> dict[str, Any]:
        return self.get(model_path(reference))

    def delete(self, reference: str) -> None:
        _finish(self._connection.send("DELETE", model_path(reference)))

    @contextmanager
    def temporary_name(self) -> Iterator[str]:
        """Yields a name that is deleted afterwards, which also deletes each model that has no other name by then.

        A model that was stored with no name at all would stay until somebody deleted it by its id.
        """
        name = f"importing-{secrets.token_hex(6)}"
        try:
            yield name
        finally:
            for reference in (name, f"{name}-gradient"):
                with suppress(CommandError):
                    self.delete(reference)

    def pin(self, name: str, version: int | None) -> dict[str, Any]:
        return self._json("PATCH", model_path(name), json={"default_version": version})

    def import_versions(self, name: str, served: Sequence[Any], withheld: Sequence[Any]) -> None:
        versions = {"served": served, "withheld": withheld}
        _finish(self._connection.send("PUT", f"{model_path(name)}/versions", json=versions))

    def convert(self, source: ModelSource, progress: Progress) -> dict[str, Any]:
        if source.path is None:
            return self.model(source.label)

        def report(stage: str | None) -> None:
            progress(_STAGES.get(stage, stage) if stage else "waiting for the converter")

        def send(source: ModelSource) -> dict[str, Any]:
            with _form(source, progress, "starting") as form:
                return self.model(_finish(self._connection.convert(form, report)))

        return _without_misfits(send, source)

    def gradient(self, reference: str, choices: Mapping[str, Any]) -> dict[str, Any]:
        return self._json("POST", f"{model_path(reference)}/gradient", json=choices)

    def infer(
        self,
        source: ModelSource,
        inputs: bytes | None,
        outputs: str,
        progress: Progress,
        parts: Sequence[tuple[str, bytes | str]] = (),
    ) -> dict[str, Any]:
        """`parts` are further parts of the form: files as bytes, and fields as text."""

        def send(source: ModelSource) -> dict[str, Any]:
            with _form(source, progress, "converting and running" if source.path else "running") as form:
                form["data"]["outputs"] = outputs
                for name, content in [*([] if inputs is None else [("inputs", inputs)]), *parts]:
                    form["files"].append((name, (None if isinstance(content, str) else name, content)))
                return self._json("POST", "/infer", **form)

        return _without_misfits(send, source)

    @contextmanager
    def download(self, reference: str, kind: str, query: Mapping[str, str]) -> Iterator[tuple[str, Iterator[bytes]]]:
        """Yields the media type, and the content in chunks."""
        with as_command_errors(), self._connection.stream(f"{model_path(reference)}/{kind}", dict(query)) as reply:
            yield reply

    def _json(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        return _finish(self._connection.json(method, path, **options))


def _finish(call: Coroutine[Any, Any, _T]) -> _T:
    with as_command_errors():
        return finish(call)


def _without_misfits(send: Callable[[ModelSource], dict[str, Any]], source: ModelSource) -> dict[str, Any]:
    """A file that only lies beside the model, such as a detector's labels.txt, does not keep it from converting."""
    while True:
        try:
            return send(source)
        except CommandError as error:
            if not error.problem.get("misfit") or (field := error.problem["field"]) not in source.found:
                raise
            warning = f": {source.label} goes without its folder's {field}. {error.detail}"
            echo(("warning", "yellow"), warning, stderr=True)
            source = source.without(field)


@contextmanager
def _form(source: ModelSource, progress: Progress, afterwards: str) -> Iterator[dict[str, Any]]:
    progress(afterwards)
    if source.path is None:
        yield {"data": {"model": source.label}, "files": []}
        return
    with ExitStack() as stack:
        model = _Upload(stack.enter_context(open_model(source.path)), progress, afterwards)
        paths = [*(("example", path) for path in source.examples), *source.files.items()]
        files = [(name, (name, path.read_bytes())) for name, path in paths]
        fields = {name: value.encode(errors="replace") for name, value in source.fields.items()}
        yield {"data": fields, "files": [("model", ("model", model)), *files]}


class _Upload:
    """Wraps a file to report how much of it has been sent."""

    def __init__(self, file: IO[bytes], progress: Progress, afterwards: str) -> None:
        self._file, self._progress, self._afterwards = file, progress, afterwards
        self.seek, self.tell = file.seek, file.tell
        self._size = file.seek(0, io.SEEK_END)
        file.seek(0)

    def read(self, size: int) -> bytes:
        piece = self._file.read(size)
        self._progress(f"sending {self.tell() / self._size:.0%}" if self.tell() < self._size else self._afterwards)
        return piece
