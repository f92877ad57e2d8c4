"""The routes."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Path, Request
from starlette.responses import FileResponse, RedirectResponse, Response

from app import schemas
from app.conversion import CONVERT_FIELDS, convert_form, model_json
from app.download import download
from app.forms import read_form
from app.inference import encode_reply, start
from app.problems import bad_request
from app.schemas import problems
from engine.catalogue import Catalogue
from engine.errors import Code, GraphferryError
from engine.tensors.files import read_arguments
from engine.tensors.json_in import parse_json

router = APIRouter()
Reference = Annotated[
    str, Path(description="An id, a name, or `name:version`.", openapi_examples={"name": {"value": "mlp"}})
]


def _catalogue(request: Request) -> Catalogue:
    catalogue: Catalogue = request.app.state.catalogue
    return catalogue


def _json(content: Any) -> Response:
    return Response(content if isinstance(content, bytes) else orjson.dumps(content), media_type="application/json")


@router.post(
    "/convert", tags=["convert and run"], response_model=schemas.Model, responses=problems(400, 413, 422, 503, 507),
    openapi_extra=schemas.CONVERT_BODY,
)  # fmt: skip
async def convert(request: Request) -> Response:
    """Converts a model to ONNX, verifies it against PyTorch, stores it, and returns its graph."""
    catalogue = _catalogue(request)
    async with catalogue.staging() as staged:
        form = await read_form(request, staged, CONVERT_FIELDS, request.app.state.settings)
        return _json(model_json(catalogue.store, await convert_form(catalogue, form, staged)))


@router.post(
    "/infer", name="infer", tags=["convert and run"], response_model=schemas.Inference,
    responses=problems(400, 404, 413, 422, 503, 507), openapi_extra=schemas.INFER_BODY,
)  # fmt: skip
async def infer_form(request: Request) -> Response:
    """Runs a stored model. As multipart, it also takes a model file, which it converts and stores first."""
    catalogue, settings = _catalogue(request), request.app.state.settings
    async with catalogue.staging() as staged:
        form = await read_form(request, staged, (*CONVERT_FIELDS, "inputs", "outputs"), settings)
        if "inputs" not in form.fields:
            raise bad_request("Expected the field 'inputs', as JSON text or an .npz or .npy file, but got none.")
        read = partial(read_arguments, form.fields["inputs"], what="'inputs'", limit_mb=settings.max_body_mb)
        reference = form.text("model")
        if reference:
            model = catalogue.store.find(reference)
        else:
            model = await convert_form(catalogue, form, staged, read([]), "auto")
    inputs = read([port.name for port in model.inputs])
    outputs = form.text("outputs")
    wanted = parse_json(outputs, "'outputs'") if outputs and outputs[0] == "[" else outputs
    return _json(encode_reply(model.id, await start(catalogue, model, inputs, wanted)))


@router.get("/models", tags=["models"], response_model=schemas.ModelList)
async def list_models(request: Request) -> Response:
    """Every stored model, without its graph."""
    store = _catalogue(request).store
    return _json({"models": [model_json(store, store.find(model_id), graph=False) for model_id in store.ids()]})


@router.get("/models/{ref}", tags=["models"], response_model=schemas.Model, responses=problems(404))
async def get_model(request: Request, ref: Reference) -> Response:
    """One model, as `/convert` returned it."""
    store = _catalogue(request).store
    return _json(model_json(store, store.find(ref)))


@router.delete("/models/{ref}", tags=["models"], status_code=204, responses=problems(404))
async def delete_model(request: Request, ref: Reference) -> Response:
    """Drops a version, all of a name's versions, or an id with every name. A model goes with its last name."""
    _catalogue(request).delete(ref)
    return Response(status_code=204)


@router.get(
    "/models/{ref}/onnx", tags=["models"], response_class=FileResponse,
    responses={200: {"content": {"application/octet-stream": {}, "application/zip": {}}}, **problems(404, 422)},
)  # fmt: skip
async def download_onnx(request: Request, ref: Reference) -> Response:
    """The model as one self-contained ONNX file or, past 2 GB, as a zip of the file and its weights."""
    return download(_catalogue(request).store.find(ref), ref.replace(":", "-"))


@router.get("/ops", tags=["service"], response_model=schemas.OperatorList, responses=problems(503))
async def list_operators(request: Request) -> Response:
    """The PyTorch operators that convert, from the rule tables."""
    converters = _catalogue(request).converters
    if not converters.operators:
        await converters.warm()
    return _json({"ops": converters.operators})


@router.get("/healthz", tags=["service"], response_model=schemas.Health)
async def health() -> Response:
    """200 while the process lives."""
    return _json({"status": "ok"})


@router.get("/readyz", tags=["service"], response_model=schemas.Health, responses=problems(503))
async def readiness(request: Request) -> Response:
    """200 once it can convert and infer."""
    catalogue = _catalogue(request)
    if not catalogue.pool.workers or not catalogue.converters.operators:
        waiting_for = "The converter" if catalogue.pool.workers else "A worker"
        raise GraphferryError(Code.DEVICE_UNAVAILABLE, f"{waiting_for} is still starting. Retry shortly.")
    return _json({"status": "ok"})


@router.get("/", include_in_schema=False)
async def home() -> Response:
    return RedirectResponse("docs")
