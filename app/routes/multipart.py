"""Reads a multipart request as it arrives, writing its files straight to the staging folder."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from app.auth.access import needs_full_key
from app.dataplane.codecs.json_depth import check_depth
from app.errors import bad_request, too_large
from app.settings import Settings
from engine.errors import Code, GraphferryError, excerpt
from engine.options import PROCESSING_FIELDS
from engine.store.folder import ModelFolder

_BATCH_BYTES = 1 << 21
_MAX_REFERENCE_BYTES = 256
_TEXT_MB, _PROCESSING_MB = 1, 64
_REPEATABLE, _INPUTS = ("example", "image", "text"), ("inputs", "example", "image", "text")


@dataclass
class Form:
    model_sha256: str | None = None
    """Of the `model` file, which is written to the staging folder's `source`."""
    example_sha256s: list[str] = field(default_factory=list)
    processing_sha256s: dict[str, str] = field(default_factory=dict)
    """Of the `PROCESSING_FIELDS`, which are written there under their own names."""
    items: dict[str, list[bytes]] = field(default_factory=dict)
    """The `image` and `text` parts. An empty text is kept, so that the others keep their places."""
    fields: dict[str, bytes] = field(default_factory=dict)
    """The other parts. Empty ones, which browsers send for blank fields, are left out."""

    def text(self, name: str) -> str | None:
        return self.fields.get(name, b"").decode(errors="replace").strip() or None


async def read_form(request: Request, staged: ModelFolder, names: Collection[str], settings: Settings) -> Form:
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or b"boundary" not in options:
        got = excerpt(request.headers.get("content-type", "no Content-Type"))
        raise bad_request(
            f"Expected multipart/form-data with a boundary, but got {got}. With curl, use -F model=@model.pt."
        )
    over_limit = too_large("The upload", settings.max_upload_mb, "--max-upload-mb")
    if int(request.headers.get("content-length", 0)) > settings.max_upload_mb << 20:
        raise over_limit
    parts = _Parts(staged, names, settings, request.state.may_upload)
    writing: asyncio.Future[Any] = asyncio.ensure_future(asyncio.sleep(0))
    try:
        parser = MultipartParser(options[b"boundary"], parts.callbacks())
        batch: list[bytes] = []
        received = flushed = 0
        async for chunk in request.stream():
            batch.append(chunk)
            received += len(chunk)
            if received > settings.max_upload_mb << 20:
                raise over_limit
            request.state.reservation.hold(parts.in_memory + received - flushed)
            if received - flushed >= _BATCH_BYTES or not chunk:  # a thread hashes and writes while more arrives
                await writing
                writing = asyncio.ensure_future(asyncio.to_thread(_feed, parser, batch))
                batch, flushed = [], received
        await writing
    except FormParserError as error:
        raise bad_request(f"The multipart body is malformed: {error}.") from None
    finally:
        await asyncio.gather(writing, return_exceptions=True)
        parts.close()
    if not parts.complete:
        raise bad_request("The multipart body ends before its closing boundary, so it was cut off. Send it again.")
    request.state.reservation.hold(parts.in_memory)
    for name in ("signature", "outputs"):
        check_depth(parts.form.fields.get(name, b""), repr(name), settings.max_json_depth)
    return parts.form


def _feed(parser: MultipartParser, chunks: list[bytes]) -> None:
    for chunk in chunks:
        parser.write(chunk)


class _Parts:
    """The parser's callbacks, which run in a thread. A short `model` part that is no file names a stored model."""

    def __init__(self, staged: ModelFolder, names: Collection[str], settings: Settings, may_upload: bool) -> None:
        self.form = Form()
        self.complete = False
        self.in_memory = self._input_bytes = 0
        self._staged, self._names, self._settings, self._may_upload = staged, names, settings, may_upload
        self._seen: list[str] = []
        self._headers = bytearray()
        self._sink: BinaryIO = BytesIO()
        self._path: Path | None = None
        self._is_file = False
        self._digest = hashlib.sha256()

    def callbacks(self) -> Any:
        return {
            "on_part_begin": self._headers.clear,
            "on_header_field": lambda data, start, end: self._headers.extend(data[start:end].lower()),
            "on_header_value": lambda data, start, end: self._headers.extend(data[start:end]),
            "on_header_end": lambda: self._headers.extend(b"\n"),
            "on_headers_finished": self._begin,
            "on_part_data": self._write,
            "on_part_end": self._end,
            "on_end": lambda: setattr(self, "complete", True),
        }

    def close(self) -> None:
        self._sink.close()

    def _begin(self) -> None:
        prefix = b"content-disposition"
        line = next((line for line in bytes(self._headers).split(b"\n") if line.startswith(prefix)), prefix)
        options = parse_options_header(line.removeprefix(prefix))[1]
        name = options.get(b"name", b"").decode(errors="replace")
        if name not in self._names:
            raise bad_request(f"There is no field {excerpt(name)}. The fields are {', '.join(self._names)}.")
        if name in self._seen and name not in _REPEATABLE:
            raise bad_request(f"The field {name!r} was sent twice. Send it once.")
        if len(self._seen) >= (limit := self._settings.max_form_parts):
            detail = f"The form has more than {limit} parts. Send fewer, or raise --max-form-parts."
            raise GraphferryError(Code.TOO_LARGE, detail)
        self._seen.append(name)
        self._is_file = bool(options.get(b"filename") or options.get(b"filename*"))
        self._digest = hashlib.sha256()
        paths = {"model": self._staged.source, "example": self._staged.example(len(self.form.example_sha256s))}
        self._path = self._staged.processing_file(name) if name in PROCESSING_FIELDS else paths.get(name)
        self._sink = self._path.open("w+b") if self._path else BytesIO()

    def _write(self, data: bytes, start: int, end: int) -> None:
        view = memoryview(data)[start:end]
        name, inputs_mb = self._seen[-1], self._settings.max_body_mb
        is_upload = name != "model" or self._is_file or self._sink.tell() + len(view) > _MAX_REFERENCE_BYTES
        if self._path and is_upload and not self._may_upload:
            raise needs_full_key("upload one")
        self._digest.update(view)
        self._sink.write(view)
        self.in_memory += 0 if self._path else len(view)
        self._input_bytes += len(view) if name in _INPUTS and not self._path else 0
        if name in _INPUTS:
            if (self._sink.tell() if self._path else self._input_bytes) > inputs_mb << 20:
                raise too_large(f"The field {name!r}", inputs_mb, "--max-body-mb")
        elif name in PROCESSING_FIELDS:
            if self._sink.tell() > _PROCESSING_MB << 20:
                raise too_large(f"The field {name!r}", _PROCESSING_MB, None)
        elif name != "model" and self._sink.tell() > _TEXT_MB << 20:
            raise bad_request(f"The field {name!r} is text of at most {_TEXT_MB} MiB, but more was sent.")

    def _end(self) -> None:
        name, size = self._seen[-1], self._sink.tell()
        with self._sink:
            self._sink.seek(0)
            if name == "example" and (size or self._is_file):
                self.form.example_sha256s.append(self._digest.hexdigest())
            elif name == "model" and (self._is_file or size > _MAX_REFERENCE_BYTES):
                self.form.model_sha256 = self._digest.hexdigest()
            elif name in PROCESSING_FIELDS and (size or self._is_file):
                self.form.processing_sha256s[name] = self._digest.hexdigest()
            elif name in PROCESSING_FIELDS:
                self._staged.processing_file(name).unlink()
            elif name == "text" or (name == "image" and (size or self._is_file)):
                self.form.items.setdefault(name, []).append(self._sink.read())
            elif size:
                self.form.fields[name] = self._sink.read()
