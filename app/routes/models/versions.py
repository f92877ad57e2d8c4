"""The route that publishes the versions of a Triton model under their own numbers."""

from __future__ import annotations

import orjson
from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.responses import Response

from app.errors import bad_request
from app.http.asgi import read_body
from app.routes import schemas
from app.routes.core import json_response, registry_of
from app.routes.models.description import model_json
from app.routes.schemas import problems
from engine.errors import excerpt
from engine.store.names import MAX_VERSION, ImportedVersion, check_name
from engine.store.store import Store
from engine.tensors.triton_config import TritonConfig

router = APIRouter()
_EXAMPLE = {"served": [{"version": 3, "model": "mlp"}], "withheld": [{"version": 7}]}
_BODY = {"required": True, "content": {"application/json": {"schema": {"type": "object"}, "example": _EXAMPLE}}}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _Served(_Strict):
    version: int = Field(ge=0, le=MAX_VERSION)
    model: str
    config: TritonConfig | None = None


class _Withheld(_Strict):
    version: int = Field(ge=0, le=MAX_VERSION)
    sha256: str | None = None


class _Versions(_Strict):
    served: list[_Served] = Field(min_length=1)
    withheld: list[_Withheld] = []


@router.put(
    "/models/{name}/versions", tags=["models"], response_model=schemas.ModelList,
    responses=problems(400, 404, 409, 413, 422), openapi_extra={"requestBody": _BODY},
)  # fmt: skip
async def import_versions(request: Request, name: str) -> Response:
    """Gives stored models these version numbers in one step, in place of those that an earlier call gave."""
    check_name(name)
    body = await read_body(request.scope, request.receive, request.app.state.settings.max_body_mb, "--max-body-mb")
    versions, store = _parse(body), registry_of(request).store
    async with store.write_lock:
        served = {each.version: _import(store, each) for each in versions.served}
        withheld = {each.version: each.sha256 for each in versions.withheld}
        if len(served | withheld) < len(versions.served) + len(versions.withheld):
            raise bad_request("A version is listed twice. List it once.")
        await store.import_versions(name, served, withheld)
    references = [f"{name}:{version}" for version in served]
    models = [model_json(registry_of(request), store.find(each), each, graph=False) for each in references]
    return json_response({"models": models})


def _parse(body: bytes) -> _Versions:
    try:
        return _Versions.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        place = excerpt(".".join(map(str, first["loc"]))) if first["loc"] else "the body"
        raise bad_request(f"{first['msg']}, at {place}. Expected as in {orjson.dumps(_EXAMPLE).decode()}.") from None


def _import(store: Store, served: _Served) -> ImportedVersion:
    model = store.find(served.model)
    if served.config:
        served.config.check(model.inputs, model.outputs)
    return ImportedVersion(model.id, served.config)
