"""The routes that download a model, as ONNX or as a C++ header. The service never compiles or runs a header."""

from __future__ import annotations

import asyncio
import zipfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from starlette.responses import FileResponse, PlainTextResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from app.http.asgi import cancel_on_disconnect
from app.routes.core import Reference, registry_of, usable_model
from app.routes.schemas import problems
from engine.backends.base import BACKENDS
from engine.codegen.namespaces import DEFAULT_NAMESPACE, checked_namespace
from engine.errors import Code, GraphferryError, excerpt
from engine.registry.registry import ModelRegistry
from engine.store.folder import ONNX_FILE, WEIGHTS_FILE
from engine.store.reader import StoredModel

router = APIRouter()
_HEADER_FILE = "model.hpp"
_Namespace = Annotated[str, Query(description="The C++ namespace of `Model`, such as `my_net` or `physics::tagger`.")]
_Checks = Annotated[
    str,
    Query(description="Whether to keep the checks on inputs.", json_schema_extra={"enum": ["true", "false"]}),
]
_CHUNK_BYTES = 1 << 20


class _HeaderResponse(PlainTextResponse):
    media_type = "text/x-c++hdr"


@router.get(
    "/models/{ref}/onnx", tags=["models"], response_class=FileResponse,
    responses={200: {"content": {"application/octet-stream": {}, "application/zip": {}}}}
    | problems(400, 404, 422, 503, 504, 507),
)  # fmt: skip
async def download_onnx(request: Request, ref: Reference, checks: _Checks = "true") -> Response:
    """The model as one self-contained ONNX file or, past 2 GB, as a zip of the file and its weights."""
    if checks.lower() not in ("true", "false"):
        raise GraphferryError(Code.BAD_REQUEST, f"'checks' must be true or false, not {excerpt(checks)}.")
    await request.body()  # the next message can then only be a disconnect
    model, stem = await usable_model(request, ref), ref.replace(":", "-")
    _require_graph(model, "so it has no ONNX file")
    if checks.lower() == "true":
        return download(model, stem)
    return await cancel_on_disconnect(request.receive, _without_checks(registry_of(request), model, stem))


@router.get(
    "/models/{ref}/cpp", tags=["models"], response_class=_HeaderResponse,
    responses=problems(400, 404, 422, 503, 504, 507),
)  # fmt: skip
async def download_cpp(request: Request, ref: Reference, namespace: _Namespace = DEFAULT_NAMESPACE) -> Response:
    """The model as one C++17 header that needs no library."""
    await request.body()  # the next message can then only be a disconnect
    model = await usable_model(request, ref)
    text = await cancel_on_disconnect(request.receive, _header(registry_of(request), model, namespace))
    return _HeaderResponse(text, headers={"content-disposition": f'attachment; filename="{ref.replace(":", "-")}.hpp"'})


async def _header(registry: ModelRegistry, model: StoredModel, namespace: str) -> bytes:
    namespace = checked_namespace(namespace)
    _require_graph(model, "and a header is written from an ONNX graph")
    async with _written(registry, model, "engine.codegen.task:write_header", namespace, _HEADER_FILE) as output:
        return await asyncio.to_thread((output / _HEADER_FILE).read_bytes)


async def _without_checks(registry: ModelRegistry, model: StoredModel, stem: str) -> Response:
    async with _written(registry, model, "engine.convert.without_checks:write_graph") as output:
        graph = output / ONNX_FILE
        return download(model, stem, graph if graph.exists() else None)


@asynccontextmanager
async def _written(registry: ModelRegistry, model: StoredModel, task: str, *arguments: str) -> AsyncIterator[Path]:
    """Runs `task` on the model's build in a converter, and yields the temporary folder that it wrote."""
    async with registry.store.staging() as staged:
        output = staged.path / "download"
        try:
            await registry.converters.run_task(task, model.build.parent, output, model.build.name, *arguments)
        except GraphferryError:
            registry.store.find(model.id)  # raises model_not_found instead, if the model was deleted meanwhile
            raise
        registry.store.find(model.id)
        yield output


def _require_graph(model: StoredModel, consequence: str) -> None:
    if not BACKENDS[model.servable.runtime].runs_onnx:
        raise GraphferryError(
            Code.INVALID_MODEL,
            f"This model runs in PyTorch, {consequence}. Convert it with runtime=onnxruntime, "
            "which gives one or says what prevents it.",
        )


def download(model: StoredModel, stem: str, graph: Path | None = None) -> Response:
    """`graph` is sent in place of the stored one. The files are open when this returns, and may then be deleted."""
    graph, weights = graph or model.build / ONNX_FILE, model.build / WEIGHTS_FILE
    if not weights.exists():
        return _OpenFileResponse(graph, f"{stem}.onnx")
    headers = {"content-disposition": f'attachment; filename="{stem}.zip"'}
    chunks = _zipped([graph, weights])
    first = next(chunks)  # opens the files now
    return StreamingResponse(chain([first], chunks), media_type="application/zip", headers=headers)


class _OpenFileResponse(FileResponse):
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
        """zipfile calls this, but `drain` does the work."""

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
                while chunk := file.read(_CHUNK_BYTES):
                    entry.write(chunk)
                    yield pipe.drain()
    yield pipe.drain()
