"""The routes that list, describe, change and delete stored models."""

from __future__ import annotations

import asyncio

from fastapi import APIRouter, Request
from starlette.responses import Response

from app.errors import bad_request
from app.routes import schemas
from app.routes.core import Reference, json_object, json_response, registry_of
from app.routes.models.description import model_json
from app.routes.schemas import problems
from engine.errors import excerpt
from engine.store.names import ID_PATTERN, MAX_VERSION
from engine.store.store import Store

router = APIRouter(tags=["models"])


@router.get("/models", response_model=schemas.ModelList)
async def list_models(request: Request) -> Response:
    """Every stored model, without its graph."""
    store, models = registry_of(request).store, []
    for model_id in store.ids():
        if store.has(model_id):
            models.append(model_json(store, store.find(model_id), graph=False))
        await asyncio.sleep(0)  # lets inference requests run during a long listing
    return json_response({"models": models})


@router.get("/models/{ref}", response_model=schemas.Model, responses=problems(404))
async def get_model(request: Request, ref: Reference) -> Response:
    """One model, as `/convert` returned it."""
    return _model_response(registry_of(request).store, ref)


def _model_response(store: Store, reference: str) -> Response:
    model, version = store.find_version(reference)
    return json_response(model_json(store, model, f"{reference.partition(':')[0]}:{version}"))


@router.patch(
    "/models/{ref}", response_model=schemas.Model, responses=problems(400, 404, 413, 422),
    openapi_extra=schemas.CHANGE_BODY,
)  # fmt: skip
async def change_model(request: Request, ref: Reference) -> Response:
    """Pins the version that a bare name means, or turns a model's batching off or on. Both last across restarts."""
    fields, store = await json_object(request), registry_of(request).store
    kinds = {"batching": (bool,), "default_version": (int, type(None))}
    if not fields or any(type(value) not in kinds.get(key, ()) for key, value in fields.items()):
        raise bad_request('Expected {"batching": false} or true, or {"default_version": 2} or null.')
    async with store.write_lock:
        if "default_version" in fields:
            await _pin(store, ref, fields["default_version"])
        if "batching" in fields:
            await store.set_batching(store.find(ref).id, fields["batching"])
        return _model_response(store, ref)


async def _pin(store: Store, name: str, version: int | None) -> None:
    if ":" in name or ID_PATTERN.fullmatch(name):
        raise bad_request(f"'default_version' belongs to a name, and {excerpt(name)} is an id or one version.")
    if version is not None and not 0 <= version <= MAX_VERSION:
        raise bad_request("'default_version' must be the number of one of the name's versions, or null.")
    if withdrawal := version is not None and store.find(f"{name}:{version}").withdrawal:
        raise withdrawal
    if not store.versions(name):
        store.find(name)  # raises model_not_found
    await store.set_default_version(name, version)


@router.delete("/models/{ref}", status_code=204, responses=problems(404, 409))
async def delete_model(request: Request, ref: Reference) -> Response:
    """Drops a version, all of a name's versions, or an id with every name. A model goes with its last name,
    unless it was also stored without one.
    """
    await registry_of(request).delete(ref)
    return Response(status_code=204)
