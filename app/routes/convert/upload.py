"""`POST /convert`: reads the form, and converts the model at once or as a job."""

from __future__ import annotations

import re
from contextlib import AsyncExitStack

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from app.errors import bad_request, to_api_error
from app.http.asgi import cancel_on_disconnect
from app.routes import schemas
from app.routes.convert.jobs import JobState, job_json, jobs_of
from app.routes.core import json_response, registry_of
from app.routes.models.description import model_json
from app.routes.multipart import Form, read_form
from app.routes.schemas import problems
from engine.errors import excerpt
from engine.options import Options, validate
from engine.registry.registry import BeforePublishing
from engine.store.folder import BuildSpec
from engine.store.names import check_name
from engine.store.publication import TEXT_FIELDS, Publication
from engine.tensors.json_in import parse_json

router = APIRouter()
_RESPOND_ASYNC = re.compile(r"(?:^|,)\s*respond-async\s*(?:[,;=]|$)", re.IGNORECASE)
_PREFER = {
    "name": "Prefer",
    "in": "header",
    "description": "With `respond-async`, the reply is a job to follow at `/jobs/{id}`.",
    "schema": {"type": "string", "enum": ["respond-async"]},
}


@router.post(
    "/convert", tags=["convert and run"], response_model=schemas.Model,
    responses={202: {"model": JobState, "description": "With `Prefer: respond-async`."}}
    | problems(400, 413, 422, 503, 507),
    openapi_extra=schemas.CONVERT_BODY | {"parameters": [_PREFER]},
)  # fmt: skip
async def convert(request: Request) -> Response:
    """Converts a model to ONNX, verifies it against the original, stores it, and returns its graph."""
    registry, jobs = registry_of(request), jobs_of(request)
    if as_job := any(map(_RESPOND_ASYNC.search, request.headers.getlist("prefer"))):
        jobs.check_room()
        registry.converters.check_room()
    async with AsyncExitStack() as cleanup:
        staged = await cleanup.enter_async_context(registry.store.staging())
        form = await read_form(request, staged, schemas.CONVERT_FIELDS, request.app.state.settings)
        spec, publication = parse_form(form)  # a bad form is refused at once, while a bad model fails the job
        if not as_job:
            model = await cancel_on_disconnect(request.receive, registry.add(spec, staged, publication))
            return json_response(model_json(registry, model, publication.name))

        async def run_job(before_publishing: BeforePublishing) -> str:
            try:
                return (await registry.add(spec, staged, publication, before_publishing)).id
            except Exception as error:
                raise to_api_error(error) from None

        job = await jobs.start(run_job, staged.build(1), publication, cleanup)
    headers = {"Location": f"/jobs/{job.id}", "Preference-Applied": "respond-async"}
    return JSONResponse(job_json(request, job), 202, headers)


def parse_form(form: Form, **defaults: str) -> tuple[BuildSpec, Publication]:
    if form.model_sha256 is None:
        got = f"the text {excerpt(text)}" if (text := form.text("model")) else "none"
        raise bad_request(f"Expected a file in the field 'model', but got {got}. With curl, use -F model=@model.pt.")
    values = defaults | {name: text for name in TEXT_FIELDS if (text := form.text(name))}
    if "signature" in values:
        values["signature"] = parse_json(form.fields["signature"], "'signature'")
    if "name" in values:
        check_name(values["name"])
    spec = BuildSpec(form.model_sha256, form.example_sha256s, validate(Options, values), form.processing_sha256s)
    _check_processing(spec)
    return spec, validate(Publication, values)


def _check_processing(spec: BuildSpec) -> None:
    sources = spec.processing_sha256s.keys() & {"tokenizer", "preprocessor"}
    if len(sources) > 1:
        raise bad_request("A model takes text or images. Send 'tokenizer' or 'preprocessor', and not both.")
    if spec.options.pooling and not sources:
        raise bad_request("'pooling' applies to text or images. Send 'tokenizer' or 'preprocessor' with it.")
    if spec.options.max_tokens and "tokenizer" not in sources:
        raise bad_request("'max_tokens' applies to text. Send 'tokenizer' with it.")
