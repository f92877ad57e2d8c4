"""The routes of the Open Inference Protocol (`/v2`), with Triton's extensions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request
from starlette.responses import Response

from app.dataplane.codecs.oip import find_model
from app.dataplane.codecs.oip_plans import EXAMPLE
from app.errors import bad_request
from app.http.asgi import InferenceResponse
from app.http.messages import oip_meta
from app.routes import oip_metadata
from app.routes.core import check_ready, json_object, json_response, registry_of, usable_model
from engine.errors import Code, GraphferryError
from engine.registry.registry import ModelRegistry
from engine.store.reader import StoredModel
from engine.tensors.json_in import parse_json

_ERROR = {"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}}
_EXTENSIONS = ["classification", "model_repository", "model_configuration", "binary_tensor_data", "statistics"]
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


def _find(request: Request, name: str) -> tuple[StoredModel, int]:
    return find_model(registry_of(request).store, name, request.path_params.get("version"))


def _versions(request: Request, name: str) -> list[int]:
    """The version in the path, or else all versions of the name."""
    version = _find(request, name)[1]
    return [version] if "version" in request.path_params else registry_of(request).store.versions(name) or [version]


def _all_versions(registry: ModelRegistry) -> Iterator[tuple[str, int, StoredModel]]:
    """Each version of each name. A model without a name goes by its id."""
    for model_id in registry.store.ids():
        for reference in registry.store.names(model_id) or [f"{model_id}:1"]:
            name, _, version = reference.partition(":")
            yield name, int(version), registry.store.find(model_id)


@router.get("")
async def server_metadata() -> Response:
    return json_response({"name": "graphferry", "version": metadata.version("graphferry"), "extensions": _EXTENSIONS})


@router.get("/health/live")
async def server_live() -> Response:
    return json_response({"live": True})


@router.get("/health/ready")
async def server_ready(request: Request) -> Response:
    check_ready(request)
    return json_response({"ready": True})


@router.get("/models/stats")
async def server_statistics(request: Request) -> Response:
    registry = registry_of(request)
    stats = registry.pool.scheduler.stats
    entries = [oip_metadata.statistics(name, n, stats(model.servable)) for name, n, model in _all_versions(registry)]
    return json_response({"model_stats": entries})


@_model_route("GET", "")
async def model_metadata(request: Request, name: Name) -> Response:
    return json_response(oip_metadata.metadata(name, _versions(request, name), _find(request, name)[0]))


@_model_route("GET", "/ready")
async def model_ready(request: Request, name: Name) -> Response:
    """200 for a stored model, unless it is withdrawn, or has been unloaded and not used since."""
    model = _find(request, name)[0]
    if withdrawal := model.withdrawal:
        raise withdrawal
    if registry_of(request).pool.scheduler.stats(model.servable).unloaded:
        raise GraphferryError(Code.BAD_REQUEST, "The model has been unloaded. Load it, or send it a request.")
    return json_response({"name": name, "ready": True})


@_model_route("GET", "/config")
async def model_configuration(request: Request, name: Name) -> Response:
    return json_response(oip_metadata.configuration(name, _find(request, name)[0]))


@_model_route("GET", "/stats")
async def model_statistics(request: Request, name: Name) -> Response:
    stats, models = registry_of(request).pool.scheduler.stats, _models_by_version(request, name)
    entries = [oip_metadata.statistics(name, n, stats(model.servable)) for n, model in models.items()]
    return json_response({"model_stats": entries})


def _models_by_version(request: Request, name: str) -> dict[int, StoredModel]:
    store = registry_of(request).store
    return {n: find_model(store, name.partition(":")[0], str(n))[0] for n in _versions(request, name)}


_INFER_BODY = {"application/json": {"schema": {"type": "object"}, "example": parse_json(EXAMPLE, "The example")}}


@_model_route("POST", "/infer", requestBody={"required": True, "content": _INFER_BODY})
async def model_infer(request: Request, name: Name) -> Response:
    """Runs a model. Tensors are JSON, or binary after the header `Inference-Header-Content-Length`."""
    # To save routing time, the fast path and `InferenceRoutes` normally give this same response first.
    meta = oip_meta(name, request.path_params.get("version"), dict(request.scope["headers"]))
    return InferenceResponse(request.app.state.dataplane, meta)


@router.post("/repository/index")
async def repository_index(request: Request) -> Response:
    registry, only_ready = registry_of(request), (await json_object(request)).get("ready")
    entries = []
    for name, version, model in sorted(_all_versions(registry), key=lambda entry: entry[:2]):
        if not model.withdrawal and not registry.pool.scheduler.stats(model.servable).unloaded:
            entries.append({"name": name, "version": str(version), "state": "READY"})
        elif not only_ready:
            reason = "withdrawn" if model.withdrawal else "unloaded"
            entries.append({"name": name, "version": str(version), "state": "UNAVAILABLE", "reason": reason})
    return json_response(entries)


@router.post("/repository/models/{name}/load")
async def load_model(request: Request, name: Name) -> Response:
    """Loads the default version now, so that its first request does not wait for that."""
    if (await json_object(request)).get("parameters"):
        raise bad_request("A load takes no configuration or files. Use POST /convert, and PATCH /models/{ref}.")
    pool = registry_of(request).pool
    await pool.run((await usable_model(request, _find(request, name)[0].id)).servable, None)
    for model in _models_by_version(request, name).values():
        pool.scheduler.stats(model.servable).unloaded = False
    return json_response({})


@router.post("/repository/models/{name}/unload")
async def unload_model(request: Request, name: Name) -> Response:
    """Frees the memory of every version. The model stays stored, and a request loads it again."""
    for model in _models_by_version(request, name).values():
        registry_of(request).pool.scheduler.unload(model.servable, for_good=False)
    return json_response({})
