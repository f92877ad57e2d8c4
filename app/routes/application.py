"""The ASGI application. `python -m app.routes.application` prints its OpenAPI document."""

from __future__ import annotations

import json
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp

from app.auth.access import is_for_inference, is_public
from app.dataplane.handler import DataPlane
from app.frontends.supervisor import FrontendSupervisor
from app.http.asgi import InferenceRoutes
from app.http.errors import is_v1, is_v2, problem
from app.page.routes import router as page_router
from app.routes import core, metrics, oip, openai
from app.routes.convert import gradient, infer, jobs, upload
from app.routes.models import download, manage, versions
from app.routes.schemas import PROBLEM, problems
from app.settings import Settings
from engine.errors import GraphferryError
from engine.registry.jobs import Jobs
from engine.registry.registry import ModelRegistry

_KEY_SCHEME = {
    "type": "http",
    "scheme": "bearer",
    "description": "A key of `--api-key` or `--infer-key`, if there are any.",
}


async def _handle_error(request: Request, error: Exception) -> Response:
    return problem(error, request.scope["path"])


def _finish_document(document: dict[str, Any]) -> None:
    """Adds to FastAPI's OpenAPI document what applies to every route: keys, and the errors of the HTTP layer."""
    components = document["components"]
    components["schemas"]["Problem"], components["securitySchemes"] = PROBLEM, {"key": _KEY_SCHEME}
    # FastAPI adds its own validation error to each route with a parameter, though none of ours can give it.
    for name in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(name, None)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            if "application/json" in operation["responses"].get("422", {}).get("content", {}):
                del operation["responses"]["422"]
            _describe_access(method.upper(), path, operation)


def _describe_access(method: str, path: str, operation: dict[str, Any]) -> None:
    statuses = [403, 503]
    if not is_public(method, path):
        statuses.append(401)
        operation["security"] = [{"key": []}, {}]
        if not is_for_inference(method, path):
            operation["description"] = f"{operation.get('description', '')}\n\nNot for an infer-only key.".strip()
    if not is_v2(path) and not is_v1(path):  # those routes describe all errors in one default response
        common = {str(status): response for status, response in problems(*statuses).items()}
        common["431"] = common["403"] | {"description": "`too_large`: the headers are too long"}
        if "requestBody" in operation:
            common["408"] = common["403"] | {"description": "`bad_request`: the body came too slowly"}
        operation["responses"] = dict(sorted((common | operation["responses"]).items()))


def _api() -> FastAPI:
    api = FastAPIOffline(
        title="graphferry",
        version=version("graphferry"),
        summary="Converts TorchScript and ONNX models, and runs them.",
        description="The examples call a model named `mlp`, so first send `examples/mlp.pt` to `/convert` under that "
        "name. Those with text call `minilm`, which can be any model that has a `tokenizer` and `pooling`.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},  # the default validator is another host
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(
            (GraphferryError, HTTPException, ClientDisconnect, OSError, Exception), _handle_error
        ),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    api.include_router(page_router)
    for module in (upload, infer, manage, download, gradient, versions, core, jobs, metrics, oip, openai):
        api.include_router(module.router)
    _finish_document(api.openapi())
    return api


def create_app(
    registry: ModelRegistry, settings: Settings, dataplane: DataPlane, frontends: FrontendSupervisor, all_jobs: Jobs
) -> ASGIApp:
    api = _api()
    api.state.registry, api.state.settings = registry, settings
    api.state.dataplane, api.state.frontends, api.state.jobs = dataplane, frontends, all_jobs
    return InferenceRoutes(api, dataplane)


if __name__ == "__main__":
    print(json.dumps(_api().openapi(), indent=2))  # noqa: T201
