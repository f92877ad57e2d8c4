"""A stored model as a download: one ONNX file or, past 2 GB, a zip of it and its weights."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from engine.errors import Code, GraphferryError
from engine.store.folder import ONNX_FILE, WEIGHTS_FILE
from engine.store.reader import StoredModel

_PIECE = 1 << 20


def download(model: StoredModel, stem: str) -> Response:
    if model.servable.runtime != "onnxruntime":
        raise GraphferryError(
            Code.INVALID_MODEL,
            "This model runs in PyTorch, so it has no ONNX file. Convert it with runtime=onnxruntime, "
            "which gives one or says what prevents it.",
        )
    graph, weights = model.build / ONNX_FILE, model.build / WEIGHTS_FILE
    if not weights.exists():
        return _HeldFile(graph, f"{stem}.onnx")
    headers = {"content-disposition": f'attachment; filename="{stem}.zip"'}
    pieces = _zipped([graph, weights])
    return StreamingResponse(chain([next(pieces)], pieces), media_type="application/zip", headers=headers)


class _HeldFile(FileResponse):
    """Opened at once, so that deleting the model does not cut the download short."""

    def __init__(self, path: Path, filename: str) -> None:
        self._file = path.open("rb")
        super().__init__(f"/dev/fd/{self._file.fileno()}", media_type="application/octet-stream", filename=filename)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await super().__call__(scope, receive, send)


class _Pipe(list[bytes]):
    """What zipfile has written and we have not sent yet."""

    def write(self, data: bytes) -> int:
        self.append(data)
        return len(data)

    def flush(self) -> None:
        """Sending is the reader's job."""

    def drain(self) -> bytes:
        data = b"".join(self)
        self.clear()
        return data


def _zipped(paths: list[Path]) -> Iterator[bytes]:
    pipe: Any = _Pipe()
    with ExitStack() as stack:
        # All are opened first, so that deleting the model does not cut the download short.
        files = [(zipfile.ZipInfo.from_file(path, path.name), stack.enter_context(path.open("rb"))) for path in paths]
        archive = stack.enter_context(zipfile.ZipFile(pipe, "w"))
        for info, file in files:
            with archive.open(info, "w") as entry:
                while piece := file.read(_PIECE):
                    entry.write(piece)
                    yield pipe.drain()
    yield pipe.drain()
