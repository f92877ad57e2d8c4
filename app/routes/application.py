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

from app.dataplane.handler import DataPlane
from app.frontends.supervisor import Fronts
from app.http.asgi import InferenceRoutes
from app.http.errors import is_v2, problem
from app.page.routes import router as page_router
from app.routes.convert.gradient import router as gradient_router
from app.routes.convert.jobs import router as jobs_router
from app.routes.core import router
from app.routes.metrics import router as metrics_router
from app.routes.models.cpp import router as cpp_router
from app.routes.models.versions import router as versions_router
from app.routes.oip import router as v2_router
from app.routes.openapi import describe_gate
from app.routes.schemas import PROBLEM
from app.settings import Settings
from engine.errors import GraphferryError
from engine.registry.jobs import Jobs
from engine.registry.registry import ModelRegistry


async def _answer(request: Request, error: Exception) -> Response:
    return problem(error, v2=is_v2(request.scope["path"]))


def _api() -> FastAPI:
    api = FastAPIOffline(
        title="graphferry",
        version=version("graphferry"),
        summary="Converts TorchScript and ONNX models, and runs them.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},  # the default validator is another host
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(
            (GraphferryError, HTTPException, ClientDisconnect, OSError, Exception), _answer
        ),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    api.include_router(page_router)
    api.include_router(router)
    api.include_router(gradient_router)
    api.include_router(versions_router)
    api.include_router(cpp_router)
    api.include_router(jobs_router)
    api.include_router(metrics_router)
    api.include_router(v2_router)
    _finish_document(api.openapi())
    return api


def _finish_document(document: dict[str, Any]) -> None:
    """FastAPI adds its own validation error to each route with a parameter, though none of ours can give it."""
    components = document["components"]["schemas"]
    components["Problem"] = PROBLEM
    for name in ("HTTPValidationError", "ValidationError"):
        components.pop(name, None)
    for operation in (operation for path in document["paths"].values() for operation in path.values()):
        if "application/json" in operation["responses"].get("422", {}).get("content", {}):
            del operation["responses"]["422"]
    describe_gate(document)


def create_app(
    registry: ModelRegistry, settings: Settings, inference: DataPlane, fronts: Fronts, jobs: Jobs
) -> ASGIApp:
    api = _api()
    api.state.registry, api.state.settings = registry, settings
    api.state.inference, api.state.fronts, api.state.jobs = inference, fronts, jobs
    return InferenceRoutes(api, inference)


if __name__ == "__main__":
    print(json.dumps(_api().openapi(), indent=2))  # noqa: T201
