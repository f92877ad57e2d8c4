"""The route that gives a model as a C++ header. The service only writes the source; it never compiles or runs it."""

from __future__ import annotations

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request
from starlette.responses import PlainTextResponse, Response

from app.http.disconnect import cancel_on_disconnect
from app.routes.core import Reference, registry_of, usable_model
from app.routes.schemas import problems
from engine.codegen.namespaces import DEFAULT_NAMESPACE, checked_namespace
from engine.errors import Code, GraphferryError
from engine.registry.registry import ModelRegistry
from engine.store.reader import StoredModel

router = APIRouter()
_HEADER_FILE = "model.hpp"
_Namespace = Annotated[str, Query(description="The C++ namespace of `Model`, such as `my_net` or `physics::tagger`.")]


class _HeaderResponse(PlainTextResponse):
    media_type = "text/x-c++hdr"


@router.get(
    "/models/{ref}/cpp",
    tags=["models"],
    response_class=_HeaderResponse,
    responses=problems(400, 404, 422, 503, 504, 507),
)
async def download_cpp(request: Request, ref: Reference, namespace: _Namespace = DEFAULT_NAMESPACE) -> Response:
    """The model as one C++17 header that needs no library."""
    registry = registry_of(request)
    await request.body()
    text = await cancel_on_disconnect(request.receive, header_of(registry, await usable_model(request, ref), namespace))
    return _HeaderResponse(text, headers={"content-disposition": f'attachment; filename="{ref.replace(":", "-")}.hpp"'})


async def header_of(registry: ModelRegistry, model: StoredModel, namespace: str | None = None) -> bytes:
    namespace = checked_namespace(namespace)
    if model.servable.runtime != "onnxruntime":
        raise GraphferryError(
            Code.INVALID_MODEL,
            "This model runs in PyTorch, and a header is written from an ONNX graph. Convert it with "
            "runtime=onnxruntime, which gives one or says what prevents it.",
        )
    async with registry.staging() as staged:
        output, arguments = staged.path / "header", (model.build.name, namespace, _HEADER_FILE)
        try:
            await registry.converters.run_task(
                "engine.codegen.task:write_header", model.build.parent, output, *arguments
            )
        except GraphferryError:
            registry.store.find(model.id)  # if it was deleted meanwhile, that is the cause
            raise
        return await asyncio.to_thread((output / _HEADER_FILE).read_bytes)
