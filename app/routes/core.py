"""The routes."""

from __future__ import annotations

import asyncio
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Path, Request
from starlette.responses import FileResponse, Response

from app.auth.access import needs_full_key
from app.dataplane.build_guard import BuildGuard
from app.dataplane.codecs.json_depth import check_depth
from app.dataplane.types import RequestMeta
from app.http.asgi import InferenceResponse, read_body
from app.http.disconnect import cancel_on_disconnect
from app.http.errors import bad_request
from app.routes import schemas
from app.routes.convert import jobs
from app.routes.convert.conversion import CONVERT_FIELDS, convert_form, model_json
from app.routes.convert.one_step import OneStep
from app.routes.models.download import download
from app.routes.multipart import read_form
from app.routes.schemas import problems
from engine.errors import Code, GraphferryError, excerpt
from engine.registry.registry import ModelRegistry
from engine.store.names import ID_PATTERN, MAX_VERSION
from engine.store.reader import StoredModel
from engine.store.store import Store
from engine.tensors.json_in import parse_json

router = APIRouter()
Reference = Annotated[
    str, Path(description="An id, a name, or `name:version`.", openapi_examples={"name": {"value": "mlp"}})
]


def registry_of(request: Request) -> ModelRegistry:
    registry: ModelRegistry = request.app.state.registry
    return registry


async def usable_model(request: Request, reference: str) -> StoredModel:
    """For a route that uses the model's build, and not only its description."""
    build_guard: BuildGuard = request.app.state.inference.build_guard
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


def check_ready(request: Request) -> None:
    if request.state.gate.is_draining:
        raise GraphferryError(Code.DEVICE_UNAVAILABLE, "The server is shutting down.")
    registry = registry_of(request)
    if unready_reason := registry.pool.unready_reason():
        raise GraphferryError(Code.DEVICE_UNAVAILABLE, unready_reason)
    parts = {"The converter": registry.converters.operators, "A front": request.app.state.fronts.are_up}
    if missing := [part for part, is_up in parts.items() if not is_up]:
        raise GraphferryError(Code.DEVICE_UNAVAILABLE, f"{missing[0]} is starting. Retry shortly.")


@router.post(
    "/convert", tags=["convert and run"], response_model=schemas.Model,
    responses=jobs.ACCEPTED | problems(400, 413, 422, 503, 507), openapi_extra=jobs.CONVERT_OR_START,
)  # fmt: skip
async def convert(request: Request) -> Response:
    """Converts a model to ONNX, verifies it against the original, stores it, and returns its graph."""
    if jobs.wants_job(request):
        return await jobs.start_job(request)
    registry = registry_of(request)
    async with registry.staging() as staged:
        form = await read_form(request, staged, CONVERT_FIELDS, request.app.state.settings)
        model = await cancel_on_disconnect(request.receive, convert_form(registry, form, staged))
        return json_response(model_json(registry.store, model, form.text("name")))


@router.post(
    "/infer", name="infer", tags=["convert and run"], response_model=schemas.Inference | schemas.FormInference,
    responses=problems(400, 404, 413, 422, 503, 504, 507), openapi_extra=schemas.INFER_BODY,
)  # fmt: skip
async def infer_form(request: Request) -> Response:
    """Runs a stored model. As multipart, it also takes a model file, which it converts first."""
    registry, settings, inference = registry_of(request), request.app.state.settings, request.app.state.inference
    async with registry.staging() as staged:
        form = await read_form(request, staged, (*CONVERT_FIELDS, "inputs", "outputs"), settings)
        if not (inputs := form.fields.get("inputs")):
            raise bad_request("Expected the field 'inputs', as JSON text or an .npz or .npy file, but got none.")
        if not (reference := form.text("model")):
            if not request.state.may_upload:
                raise needs_full_key("upload one")
            one_step = OneStep(registry, inference, form, staged)
            reply = await cancel_on_disconnect(request.receive, one_step.answer())
            request.state.timing = one_step.timing
            return Response(b"".join(reply.parts), media_type="application/json")
    envelope = RequestMeta("form", reference, outputs=form.text("outputs"))
    return InferenceResponse(inference, envelope, inputs)


@router.get("/models", tags=["models"], response_model=schemas.ModelList)
async def list_models(request: Request) -> Response:
    """Every stored model, without its graph."""
    store, models = registry_of(request).store, []
    for model_id in store.ids():
        if store.has(model_id):
            models.append(model_json(store, store.find(model_id), graph=False))
        await asyncio.sleep(0)  # inference goes on during a long list
    return json_response({"models": models})


@router.get("/models/{ref}", tags=["models"], response_model=schemas.Model, responses=problems(404))
async def get_model(request: Request, ref: Reference) -> Response:
    """One model, as `/convert` returned it."""
    return _model_response(registry_of(request).store, ref)


def _model_response(store: Store, reference: str) -> Response:
    model, version = store.find_version(reference)
    return json_response(model_json(store, model, f"{reference.partition(':')[0]}:{version}"))


@router.patch(
    "/models/{ref}", tags=["models"], response_model=schemas.Model, responses=problems(400, 404, 413, 422),
    openapi_extra=schemas.CHANGE_BODY,
)  # fmt: skip
async def change_model(request: Request, ref: Reference) -> Response:
    """Pins the version that a bare name means, or turns a model's batching off or on. Both last across restarts."""
    fields, store = await json_object(request), registry_of(request).store
    kinds = {"batching": (bool,), "default_version": (int, type(None))}
    if not fields or any(type(value) not in kinds.get(key, ()) for key, value in fields.items()):
        raise bad_request('Expected {"batching": false} or true, or {"default_version": 2} or null.')
    if "default_version" in fields:
        _pin(store, ref, fields["default_version"])
    if "batching" in fields:
        store.set_batching(store.find(ref).id, fields["batching"])
    return _model_response(store, ref)


def _pin(store: Store, name: str, version: int | None) -> None:
    if ":" in name or ID_PATTERN.fullmatch(name):
        raise bad_request(f"'default_version' belongs to a name, and {excerpt(name)} is an id or one version.")
    if version is not None and not 0 <= version <= MAX_VERSION:
        raise bad_request("'default_version' must be the number of one of the name's versions, or null.")
    if withdrawal := version is not None and store.find(f"{name}:{version}").withdrawal:
        raise withdrawal
    if not store.versions(name):
        store.find(name)  # raises model_not_found
    store.set_default_version(name, version)


@router.delete("/models/{ref}", tags=["models"], status_code=204, responses=problems(404, 409))
async def delete_model(request: Request, ref: Reference) -> Response:
    """Drops a version, all of a name's versions, or an id with every name. A model goes with its last name,
    unless it was also stored without one.
    """
    registry_of(request).delete(ref)
    return Response(status_code=204)


@router.get(
    "/models/{ref}/onnx", tags=["models"], response_class=FileResponse,
    responses={200: {"content": {"application/octet-stream": {}, "application/zip": {}}}, **problems(404, 422, 504)},
)  # fmt: skip
async def download_onnx(request: Request, ref: Reference) -> Response:
    """The model as one self-contained ONNX file or, past 2 GB, as a zip of the file and its weights."""
    return download(await usable_model(request, ref), ref.replace(":", "-"))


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
