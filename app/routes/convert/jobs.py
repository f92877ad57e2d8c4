"""The routes that list, show and cancel the jobs that `/convert` starts under `Prefer: respond-async`."""

from __future__ import annotations

import json
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from app.http.errors import problem
from app.routes.core import registry_of
from app.routes.schemas import problems
from engine.convert.stages import Stage
from engine.errors import GraphferryError
from engine.registry.jobs import Job, Jobs, Status
from engine.store.publication import given_name

router = APIRouter(tags=["jobs"])
JobId = Annotated[str, Path(description="From the reply to `/convert` with `Prefer: respond-async`.")]


class JobState(BaseModel):
    id: str
    name: str | None = Field(description="The name that the model is to be stored under, or that it got.")
    status: Status
    stage: Stage | None = Field(description="The current one, or the last seen before it failed or was cancelled.")
    model: str | None = Field(description="The model's id, once it has succeeded.")
    error: dict[str, Any] | None = Field(description="The problem that `/convert` would have answered with.")
    created: datetime
    finished: datetime | None


class JobList(BaseModel):
    jobs: list[JobState]


@router.get("/jobs", response_model=JobList)
async def list_jobs(request: Request) -> Response:
    """The jobs that are unfinished or have not expired, newest first."""
    return JSONResponse({"jobs": [job_json(request, job) for job in jobs_of(request).newest_first()]})


@router.get("/jobs/{id}", response_model=JobState, responses=problems(404))
async def get_job(request: Request, id: JobId) -> Response:
    """A job's status and stage, and at its end the model or the error."""
    return JSONResponse(job_json(request, jobs_of(request).find(id)))


@router.delete("/jobs/{id}", response_model=JobState, responses=problems(404))
async def cancel_job(request: Request, id: JobId) -> Response:
    """Ends the job and its converter. A job that has ended already stays as it is."""
    return JSONResponse(job_json(request, await jobs_of(request).cancel(id)))


def jobs_of(request: Request) -> Jobs:
    jobs: Jobs = request.app.state.jobs
    return jobs


def job_json(request: Request, job: Job) -> dict[str, Any]:
    error = job.error and json.loads(bytes(problem(GraphferryError.from_json(job.error)).body))
    finished = job.finished and _iso_time(job.finished)
    fields = {name: getattr(job, name) for name in JobState.model_fields}
    if job.unique_name and job.name and job.model:
        fields["name"] = given_name(job.name, registry_of(request).store.names(job.model))
    return fields | {"error": error, "created": _iso_time(job.created), "finished": finished}


def _iso_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds")
