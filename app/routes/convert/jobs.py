"""`Prefer: respond-async`, and the routes of the jobs that it starts."""

from __future__ import annotations

import json
import re
from contextlib import AsyncExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from app.http.errors import problem, to_api_error
from app.routes import schemas
from app.routes.convert.conversion import CONVERT_FIELDS, check_form, convert_form
from app.routes.multipart import read_form
from app.routes.schemas import problems
from engine.convert.stages import Stage
from engine.errors import GraphferryError
from engine.registry.jobs import Job, Jobs, Status

router = APIRouter(tags=["jobs"])
JobId = Annotated[str, Path(description="From the reply to `/convert` with `Prefer: respond-async`.")]
_RESPOND_ASYNC = re.compile(r"(?:^|,)\s*respond-async\s*(?:[,;=]|$)", re.IGNORECASE)


class JobState(BaseModel):
    id: str
    name: str | None = Field(description="That the model is to be stored under.")
    status: Status
    stage: Stage | None = Field(description="Where it is, or the last one seen before it failed or was cancelled.")
    model: str | None = Field(description="The model's id, once it has succeeded.")
    error: dict[str, Any] | None = Field(description="The problem that `/convert` would have answered with.")
    created: datetime
    finished: datetime | None


class JobList(BaseModel):
    jobs: list[JobState]


ACCEPTED: dict[int | str, dict[str, Any]] = {202: {"model": JobState, "description": "With `Prefer: respond-async`."}}
CONVERT_OR_START = schemas.CONVERT_BODY | {
    "parameters": [
        {
            "name": "Prefer",
            "in": "header",
            "description": "With `respond-async`, the reply is a job to follow at `/jobs/{id}`.",
            "schema": {"type": "string", "enum": ["respond-async"]},
        }
    ]
}


def wants_job(request: Request) -> bool:
    return any(map(_RESPOND_ASYNC.search, request.headers.getlist("prefer")))


async def start_job(request: Request) -> Response:
    """What is wrong with the form itself is refused at once. What is wrong with the model fails the job."""
    registry, jobs = request.app.state.registry, _jobs(request)
    jobs.check_room()
    registry.converters.check_room()
    async with AsyncExitStack() as held:
        staged = await held.enter_async_context(registry.staging())
        form = await read_form(request, staged, CONVERT_FIELDS, request.app.state.settings)
        check_form(form)

        async def convert() -> str:
            try:
                return (await convert_form(registry, form, staged)).id
            except Exception as error:
                raise to_api_error(error) from None

        job = await jobs.start(convert, staged.build(1), form.text("name"), held)
    return JSONResponse(_job_json(job), 202, {"Location": f"/jobs/{job.id}", "Preference-Applied": "respond-async"})


@router.get("/jobs", response_model=JobList)
async def list_jobs(request: Request) -> Response:
    """The jobs that are unfinished or have not expired, newest first."""
    return JSONResponse({"jobs": [_job_json(job) for job in _jobs(request).newest_first()]})


@router.get("/jobs/{id}", response_model=JobState, responses=problems(404))
async def get_job(request: Request, id: JobId) -> Response:
    """A job's status and stage, and at its end the model or the error."""
    return JSONResponse(_job_json(_jobs(request).find(id)))


@router.delete("/jobs/{id}", response_model=JobState, responses=problems(404))
async def cancel_job(request: Request, id: JobId) -> Response:
    """Ends the job and its converter. A job that has ended already stays as it is."""
    return JSONResponse(_job_json(await _jobs(request).cancel(id)))


def _jobs(request: Request) -> Jobs:
    jobs: Jobs = request.app.state.jobs
    return jobs


def _job_json(job: Job) -> dict[str, Any]:
    error = job.error and json.loads(bytes(problem(GraphferryError.from_json(job.error)).body))
    finished = job.finished and _moment(job.finished)
    return asdict(job) | {"error": error, "created": _moment(job.created), "finished": finished}


def _moment(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds")
