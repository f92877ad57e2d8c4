"""The routes of OpenAI's API that an embedding model needs."""

from __future__ import annotations

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request
from starlette.responses import Response

from app.dataplane.processing.codecs import embeds_text
from app.dataplane.types import RequestMeta
from app.http.asgi import InferenceResponse
from app.routes.core import json_response, registry_of
from engine.errors import Code, GraphferryError, excerpt
from engine.store.reader import StoredModel

_ERROR = {"type": "object", "required": ["error"], "properties": {"error": {"type": "object"}}}
router = APIRouter(
    prefix="/v1",
    tags=["OpenAI"],
    responses={"default": {"description": "An error.", "content": {"application/json": {"schema": _ERROR}}}},
)
_FIELDS = {
    "model": {"type": "string", "description": "A model that has a `tokenizer` and `pooling`."},
    "input": {"type": ["string", "array"], "items": {"type": "string"}},
    "encoding_format": {"type": "string", "enum": ["float", "base64"]},
    "dimensions": {"type": "integer", "description": "Cuts each vector, and normalises it again."},
    "truncate": {"type": "boolean", "description": "Cuts a text that is too long, which is otherwise refused."},
    "timeout": {"type": "number", "description": "The seconds that it may wait for a worker."},
    "user": {"type": "string", "description": "It has no effect."},
}
_BODY = {
    "schema": {"type": "object", "required": ["model", "input"], "properties": _FIELDS},
    "example": {"model": "minilm", "input": ["A sentence.", "Another."]},
}


@router.post("/embeddings", openapi_extra={"requestBody": {"required": True, "content": {"application/json": _BODY}}})
async def create_embeddings(request: Request) -> Response:
    """A normalised vector for each text."""
    # To save routing time, the fast path and `InferenceRoutes` normally answer first.
    return InferenceResponse(request.app.state.dataplane, RequestMeta("embeddings"))


@router.get("/models")
async def list_embedding_models(request: Request) -> Response:
    """The models that `/v1/embeddings` can run: by name, or by id if they have none."""
    store, entries = registry_of(request).store, {}
    for model_id in store.ids():
        if store.has(model_id):
            for name in {each.partition(":")[0] for each in store.names(model_id)} or {model_id}:
                if embeds_text(model := store.find(name)):
                    entries[name] = _entry(name, model)
        await asyncio.sleep(0)  # lets inference requests run during a long listing
    return json_response({"object": "list", "data": [entries[name] for name in sorted(entries)]})


@router.get("/models/{ref}")
async def get_embedding_model(request: Request, ref: Annotated[str, Path(examples=["minilm"])]) -> Response:
    if not embeds_text(model := registry_of(request).store.find(ref)):
        detail = f"{excerpt(ref)} does not embed text. Convert it with 'tokenizer' and 'pooling'."
        raise GraphferryError(Code.MODEL_NOT_FOUND, detail)
    return json_response(_entry(ref, model))


def _entry(name: str, model: StoredModel) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(model.build.parent.stat().st_mtime), "owned_by": "graphferry"}
