"""The HTTP API, as the commands use it."""

from __future__ import annotations

import io
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any
from urllib.parse import quote

import httpx

from app.cli.errors import CommandError, Exit, from_problem, usage
from app.cli.files.uploads import open_model
from app.cli.sources import ModelSource
from app.cli.terminal import Progress

_TIMEOUT = httpx.Timeout(None, connect=10)
"""The server limits each conversion and run itself."""
_CANCEL_SECONDS = 3
_POLL_SECONDS = 0.1
_STAGES = {
    "recognise": "reading the file",
    "export": "loading the model",
    "lower": "converting",
    "verify": "verifying",
    "tune": "tuning",
}


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        address = _address(url)
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        # A server's GRAPHFERRY_API_KEY may list several keys, any of which will do.
        if (key := (key or "").partition(",")[0].strip()) and not (key.isascii() and key.isprintable()):
            raise usage("The API key has a character that a header cannot carry. Copy it again.")
        self._http = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT,
            # No proxy for this machine, except that HTTPS needs the environment's certificate settings.
            trust_env=address.host not in ("localhost", "127.0.0.1", "::1") or address.scheme == "https",
        )

    def close(self) -> None:
        self._http.close()

    def get(self, path: str) -> dict[str, Any]:
        return self._json(self._send("GET", path))

    def model(self, reference: str) -> dict[str, Any]:
        return self.get(_model_path(reference))

    def delete(self, reference: str) -> None:
        self._send("DELETE", _model_path(reference))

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
        return self._json(self._send("PATCH", _model_path(name), json={"default_version": version}))

    def import_versions(self, name: str, served: Sequence[Any], withheld: Sequence[Any]) -> None:
        self._send("PUT", f"{_model_path(name)}/versions", json={"served": served, "withheld": withheld})

    def convert(self, source: ModelSource, progress: Progress) -> dict[str, Any]:
        """Runs the conversion as a job, and cancels it if the command is interrupted."""
        if source.path is None:
            return self.model(source.label)
        with _form(source, progress, "starting") as form:
            job = self._json(self._send("POST", "/convert", headers={"Prefer": "respond-async"}, **form))
        path = f"/jobs/{quote(job['id'], safe='')}"
        try:
            while job["status"] in ("queued", "running"):
                progress(_STAGES.get(job["stage"], job["stage"]) or "waiting for the converter")
                time.sleep(_POLL_SECONDS)
                job = self.get(path)
        except (KeyboardInterrupt, SystemExit):
            with suppress(httpx.HTTPError):
                self._http.delete(path, timeout=_CANCEL_SECONDS)
            raise
        if job["error"]:
            raise from_problem(job["error"]["status"], job["error"])
        if job["status"] != "succeeded":
            raise CommandError(Exit.SERVER, "cancelled", "The conversion was cancelled on the server.")
        return self.model(job["model"])

    def gradient(self, reference: str, choices: Mapping[str, Any]) -> dict[str, Any]:
        return self._json(self._send("POST", f"{_model_path(reference)}/gradient", json=choices))

    def infer(self, source: ModelSource, inputs: bytes, outputs: str, progress: Progress) -> dict[str, Any]:
        with _form(source, progress, "converting and running" if source.path else "running") as form:
            form["data"]["outputs"] = outputs
            form["files"].append(("inputs", ("inputs", inputs)))
            return self._json(self._send("POST", "/infer", **form))

    @contextmanager
    def download(self, reference: str, kind: str, query: Mapping[str, str]) -> Iterator[tuple[str, Iterator[bytes]]]:
        """Yields the media type, and the content in chunks."""
        with self._failures(), self._http.stream("GET", f"{_model_path(reference)}/{kind}", params=query) as reply:
            self._check(reply)
            yield reply.headers.get("content-type", ""), reply.iter_bytes()

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self._failures():
            reply = self._http.request(method, path, **options)
            self._check(reply)
            return reply

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            detail = f"No server answers at {self.url} ({error}). Start one with `graphferry serve`, or check --url."
            raise CommandError(Exit.SERVER, "unreachable", detail) from None
        except httpx.HTTPError as error:
            detail = f"The connection to {self.url} broke ({str(error) or type(error).__name__}). Retry."
            raise CommandError(Exit.SERVER, "unreachable", detail) from None

    def _check(self, reply: httpx.Response) -> None:
        if not reply.is_success:
            reply.read()
            problem = self._json(reply)
            raise (
                from_problem(reply.status_code, problem)
                if {"code", "detail"} <= {*problem}
                else self._not_graphferry(reply)
            )

    def _json(self, reply: httpx.Response) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(content := reply.json(), dict):
                return content
        raise self._not_graphferry(reply)

    def _not_graphferry(self, reply: httpx.Response) -> CommandError:
        moved = f", pointing to {reply.headers['location']}" if reply.has_redirect_location else ""
        detail = f"{self.url} answered {reply.status_code}{moved}, and not as graphferry does. Check --url."
        return CommandError(Exit.SERVER, "unreachable", detail)


def _address(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        address = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        if address.scheme in ("http", "https") and address.host and (address.port or 0) < 1 << 16:
            return address.copy_with(query=None, fragment=None)
    raise usage(f"--url must look like http://localhost:8000, not {url!r}.")


def _model_path(reference: str) -> str:
    """Dots are escaped, so that `..` is not taken for the parent path."""
    return f"/models/{quote(reference, safe=':', errors='replace').replace('.', '%2E')}"


@contextmanager
def _form(source: ModelSource, progress: Progress, afterwards: str) -> Iterator[dict[str, Any]]:
    progress(afterwards)
    if source.path is None:
        yield {"data": {"model": source.label}, "files": []}
        return
    with ExitStack() as stack:
        model = _Upload(stack.enter_context(open_model(source.path)), progress, afterwards)
        examples = [("example", ("example", path.read_bytes())) for path in source.examples]
        fields = {name: value.encode(errors="replace") for name, value in source.fields.items()}
        yield {"data": fields, "files": [("model", ("model", model)), *examples]}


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
