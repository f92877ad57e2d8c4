"""The helpers that all routes share, and the routes about the service itself: health, readiness and operators."""

from __future__ import annotations

from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Path, Request
from starlette.responses import Response

from app.dataplane.build_guard import BuildGuard
from app.dataplane.codecs.json_depth import check_depth
from app.errors import bad_request, shutting_down
from app.frontends.supervisor import FrontendSupervisor
from app.http.asgi import read_body
from app.http.middleware import AccessMiddleware
from app.routes import schemas
from app.routes.schemas import problems
from engine.errors import Code, GraphferryError, excerpt
from engine.registry.registry import ModelRegistry
from engine.store.names import check_name
from engine.store.publication import Publication
from engine.store.reader import StoredModel
from engine.tensors.json_in import parse_json

router = APIRouter()
_REFERENCE = "An id, a name, or `name:version`."
Reference = Annotated[str, Path(description=_REFERENCE, openapi_examples={"name": {"value": "mlp"}})]
ChangedReference = Annotated[str, Path(description=_REFERENCE)]
"""For a route that changes the model. It has no example, since Swagger UI would fill that in."""


def registry_of(request: Request) -> ModelRegistry:
    registry: ModelRegistry = request.app.state.registry
    return registry


async def usable_model(request: Request, reference: str) -> StoredModel:
    """Waits for a pending check or rebuild. It is for routes that use the model's files, and not only describe it."""
    build_guard: BuildGuard = request.app.state.dataplane.build_guard
    return await build_guard.usable(build_guard.store.find(reference))


def json_response(content: Any) -> Response:
    return Response(orjson.dumps(content), media_type="application/json")


async def json_object(request: Request) -> dict[str, Any]:
    """An empty body counts as an empty object."""
    body = await read_body(request.scope, request.receive, 1, None)
    check_depth(body, "The request body", request.app.state.settings.max_json_depth)
    fields = parse_json(body, "The request body") if body.strip() else {}
    if not isinstance(fields, dict):
        raise bad_request(f"Expected a JSON object, but got {excerpt(fields)}.")
    return fields


def read_naming(fields: dict[str, Any]) -> Publication:
    """The `name` and `unique_name` of a JSON body."""
    name, is_unique = fields.get("name"), fields.get("unique_name")
    if not isinstance(name, str | None):
        raise bad_request(f"'name' must be text, not {excerpt(name)}.")
    if not isinstance(is_unique, bool | None):
        raise bad_request(f"'unique_name' must be true or false, not {excerpt(is_unique)}.")
    return Publication(check_name(name) if (name := (name or "").strip()) else None, unique_name=is_unique)


def check_ready(request: Request) -> None:
    check_parts(registry_of(request), request.app.state.frontends, request.state.middleware)


def check_parts(registry: ModelRegistry, frontends: FrontendSupervisor, middleware: AccessMiddleware) -> None:
    """Raises unless the server is ready."""
    if middleware.is_draining:
        raise shutting_down()
    if unready_reason := registry.pool.unready_reason():
        raise GraphferryError(Code.DEVICE_UNAVAILABLE, unready_reason)
    parts = {"The converter": registry.converters.operators, "A frontend": frontends.are_up}
    if missing := [part for part, is_up in parts.items() if not is_up]:
        raise GraphferryError(Code.DEVICE_UNAVAILABLE, f"{missing[0]} is starting. Retry shortly.")


@router.get("/ops", tags=["service"], response_model=schemas.OperatorList, responses=problems(503))
async def list_operators(request: Request) -> Response:
    """The PyTorch operators that convert, from the rule tables."""
    converters = registry_of(request).converters
    if not converters.operators:
        await converters.warm()
    return json_response({"ops": converters.operators})


@router.get("/healthz", tags=["service"], response_model=schemas.Health)
async def health() -> Response:
    """200 while the process lives."""
    return json_response({"status": "ok"})


@router.get("/readyz", tags=["service"], response_model=schemas.Health, responses=problems(503))
async def readiness(request: Request) -> Response:
    """200 once it can convert and infer."""
    check_ready(request)
    return json_response({"status": "ok"})
