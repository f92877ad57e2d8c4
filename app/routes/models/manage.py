"""The routes that list, describe, change and delete stored models."""

from __future__ import annotations

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request
from starlette.responses import Response

from app.errors import bad_request
from app.routes import schemas
from app.routes.core import ChangedReference, Reference, json_object, json_response, read_naming, registry_of
from app.routes.models.description import model_json
from app.routes.schemas import problems
from engine.errors import excerpt
from engine.registry.registry import ModelRegistry
from engine.store.names import ID_PATTERN, MAX_VERSION
from engine.store.store import Store

router = APIRouter(tags=["models"])
_CHANGES = {"batching": (bool,), "default_version": (int, type(None)), "name": (str,), "unique_name": (bool,)}
_Only = Annotated[
    str | None,
    Query(description="Every `name:version` and id that may go, with commas between. If more would, nothing does."),
]


@router.get("/models", response_model=schemas.ModelList)
async def list_models(request: Request) -> Response:
    """Every stored model, without its graph."""
    registry, models = registry_of(request), []
    store = registry.store
    for model_id in store.ids():
        if store.has(model_id):
            models.append(model_json(registry, store.find(model_id), graph=False))
        await asyncio.sleep(0)  # lets inference requests run during a long listing
    return json_response({"models": models})


@router.get("/models/{ref}", response_model=schemas.Model, responses=problems(404))
async def get_model(request: Request, ref: Reference) -> Response:
    """One model, as `/convert` returned it."""
    return _model_response(registry_of(request), ref)


def _model_response(registry: ModelRegistry, reference: str) -> Response:
    model, version = registry.store.find_version(reference)
    return json_response(model_json(registry, model, f"{reference.partition(':')[0]}:{version}"))


@router.patch(
    "/models/{ref}", response_model=schemas.Model, responses=problems(400, 404, 413, 422),
    openapi_extra=schemas.CHANGE_BODY,
)  # fmt: skip
async def change_model(request: Request, ref: ChangedReference) -> Response:
    """Pins the version that a bare name means, gives a model another name, or turns its batching off or on."""
    fields, store = await json_object(request), registry_of(request).store
    if not fields or any(type(value) not in _CHANGES.get(key, ()) for key, value in fields.items()):
        raise bad_request('Expected {"batching": false} or true, {"default_version": 2} or null, or {"name": "net"}.')
    naming = read_naming(fields)
    if fields.keys() & {"name", "unique_name"} and (not naming.name or "default_version" in fields):
        raise bad_request("To add a name, send one in 'name', and leave 'default_version' for another request.")
    async with store.write_lock:
        if naming.name:
            if withdrawal := (model := store.find(ref)).withdrawal:
                raise withdrawal
            await store.publish(model.id, naming)
        if "default_version" in fields:
            await _pin(store, ref, fields["default_version"])
        if "batching" in fields:
            await store.set_batching(store.find(ref).id, fields["batching"])
        if naming.name:  # so that the warnings are about the new version
            return json_response(model_json(registry_of(request), store.find(model.id), naming.name))
        return _model_response(registry_of(request), ref)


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
async def delete_model(request: Request, ref: ChangedReference, only: _Only = None) -> Response:
    """Drops a version, all of a name's versions, or an id with every name. A model goes with its last name,
    unless it was also stored without one.
    """
    await registry_of(request).delete(ref, None if only is None else {each.strip() for each in only.split(",")})
    return Response(status_code=204)
