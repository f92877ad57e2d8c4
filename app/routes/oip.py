"""The routes of the Open Inference Protocol (`/v2`), with Triton's extensions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request
from starlette.responses import Response

from app.dataplane import oip_service
from app.http.asgi import InferenceResponse
from app.http.messages import oip_meta
from app.routes.core import check_ready, json_object, json_response, registry_of

_ERROR = {"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}}
_VERSION = {"name": "version", "in": "path", "required": True, "schema": {"type": "string"}, "example": "1"}
router = APIRouter(
    prefix="/v2",
    tags=["Open Inference Protocol"],
    responses={"default": {"description": "An error.", "content": {"application/json": {"schema": _ERROR}}}},
)
Name = Annotated[str, Path(description="A name or an id.", openapi_examples={"name": {"value": "mlp"}})]


def _model_route(method: str, suffix: str, **extra: Any) -> Callable[[Callable[..., Any]], None]:
    """Registers a handler twice: for a model's default version, and for a given version."""

    def add(handler: Callable[..., Any]) -> None:
        router.add_api_route(f"/models/{{name}}{suffix}", handler, methods=[method], openapi_extra=extra)
        router.add_api_route(
            f"/models/{{name}}/versions/{{version}}{suffix}", handler, methods=[method],
            name=f"{handler.__name__}_of_version", openapi_extra={"parameters": [_VERSION], **extra},
        )  # fmt: skip

    return add


def _version(request: Request) -> str | None:
    return request.path_params.get("version")


@router.get("")
async def server_metadata() -> Response:
    return json_response(oip_service.server_metadata())


@router.get("/health/live")
async def server_live() -> Response:
    return json_response({"live": True})


@router.get("/health/ready")
async def server_ready(request: Request) -> Response:
    check_ready(request)
    return json_response({"ready": True})


@router.get("/models/stats")
async def server_statistics(request: Request) -> Response:
    return json_response(oip_service.statistics(registry_of(request)))


@_model_route("GET", "")
async def model_metadata(request: Request, name: Name) -> Response:
    return json_response(oip_service.model_metadata(registry_of(request), name, _version(request)))


@_model_route("GET", "/ready")
async def model_ready(request: Request, name: Name) -> Response:
    """200 for a stored model, unless it is withdrawn, or has been unloaded and not used since."""
    oip_service.check_model_ready(registry_of(request), name, _version(request))
    return json_response({"name": name, "ready": True})


@_model_route("GET", "/config")
async def model_configuration(request: Request, name: Name) -> Response:
    return json_response(oip_service.model_configuration(registry_of(request), name, _version(request)))


@_model_route("GET", "/stats")
async def model_statistics(request: Request, name: Name) -> Response:
    return json_response(oip_service.statistics(registry_of(request), name, _version(request)))


_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
_INFER_BODY = {"application/json": {"schema": {"type": "object"}, "example": _EXAMPLE}}


@_model_route("POST", "/infer", requestBody={"required": True, "content": _INFER_BODY})
async def model_infer(request: Request, name: Name) -> Response:
    """Runs a model. Tensors are JSON, or binary after the header `Inference-Header-Content-Length`."""
    # To save routing time, the fast path and `InferenceRoutes` normally give this same response first.
    meta = oip_meta(name, _version(request), dict(request.scope["headers"]))
    return InferenceResponse(request.app.state.dataplane, meta)


@router.post("/repository/index")
async def repository_index(request: Request) -> Response:
    only_ready = bool((await json_object(request)).get("ready"))
    return json_response(oip_service.repository_index(registry_of(request), only_ready))


@router.post("/repository/models/{name}/load")
async def load_model(request: Request, name: Name) -> Response:
    """Loads the default version now, so that its first request does not wait for that."""
    has_parameters = bool((await json_object(request)).get("parameters"))
    await oip_service.load_model(registry_of(request), request.app.state.dataplane.build_guard, name, has_parameters)
    return json_response({})


@router.post("/repository/models/{name}/unload")
async def unload_model(request: Request, name: Annotated[str, Path(description="A name or an id.")]) -> Response:
    """Frees the memory of every version. The model stays stored, and a request loads it again."""
    oip_service.unload_model(registry_of(request), name)
    return json_response({})
