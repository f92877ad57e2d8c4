"""Conversions that outlive their request. Each has a record on disk, so that a restart loses none."""

from __future__ import annotations

import asyncio
import json
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from engine.convert.stages import stage_of
from engine.errors import Code, GraphferryError, excerpt
from engine.registry.registry import BeforePublishing
from engine.store.folder import flush, write_atomically
from engine.store.publication import Publication, given_name
from engine.store.reader import StoreReader
from engine.store.store import run_uncancelled

log = logging.getLogger("graphferry")
MAX_FINISHED = 1000
_RECORD = re.compile(r"[0-9a-f]{24}\.json")
_STAGE_SECONDS = 0.05
_INTERRUPTED = GraphferryError(Code.WORKER_CRASHED, "The server stopped before this job ended. Send the model again.")

_Convert = Callable[[BeforePublishing], Awaitable[str]]


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass
class Job:
    id: str
    name: str | None
    """The name to publish the model under."""
    created: float
    status: Status = Status.QUEUED
    stage: str | None = None
    """The current stage, or the one in which it failed or was cancelled."""
    model: str | None = None
    """In the record of an unfinished job, the model that it was about to publish."""
    error: dict[str, Any] | None = None
    finished: float | None = None
    batching: bool | None = None
    unique_name: bool | None = None


class Jobs:
    def __init__(self, folder: Path, max_unfinished: int, keep_seconds: float) -> None:
        self._folder, self._max_unfinished, self._keep_seconds = folder, max_unfinished, keep_seconds
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._stopping = False
        self._writer = ThreadPoolExecutor(1)
        """Keeps fsync off the event loop. A single thread keeps the writes in order."""
        self._starting = 0
        folder.mkdir(exist_ok=True)
        for half_written in folder.glob("*.new"):
            half_written.unlink()
        records = filter(None, (_read(path) for path in folder.iterdir() if _RECORD.fullmatch(path.name)))
        self._jobs = {job.id: job for job in sorted(records, key=lambda job: job.created)}
        for job in self._jobs.values():
            if job.finished is None:
                error = None if _was_published(job, folder.parent) else _INTERRUPTED
                self._jobs[job.id] = _ended(job, Status.FAILED if error else Status.SUCCEEDED, error)
                self._write_end(self._jobs[job.id])
        self._expire()

    def check_room(self) -> None:
        if (unfinished := len(self._tasks) + self._starting) >= self._max_unfinished:
            detail = f"{unfinished} jobs are unfinished. Retry later, cancel some, or raise --max-jobs."
            raise GraphferryError(Code.OVERLOADED, detail)

    async def start(self, convert: _Convert, build: Path, publication: Publication, cleanup: AsyncExitStack) -> Job:
        """`convert` works in `build`, and returns the model's id. The job takes `cleanup` over, to run at its end."""
        self.check_room()
        self._expire()
        job = Job(secrets.token_hex(12), publication.name, time.time())
        job.batching, job.unique_name = publication.batching, publication.unique_name
        self._starting += 1
        try:
            await asyncio.wrap_future(self._writer.submit(self._write, job))
        finally:
            self._starting -= 1
        self._jobs[job.id] = job
        self._tasks[job.id] = asyncio.create_task(self._run(job, convert, build, cleanup.pop_all()))
        await asyncio.sleep(0)  # a task that is cancelled before its first step would skip its clean-up
        return job

    def newest_first(self) -> list[Job]:
        self._expire()
        return list(reversed(self._jobs.values()))

    def find(self, job_id: str) -> Job:
        if (job := self._jobs.get(job_id)) is None or self._is_old(job):
            raise GraphferryError(
                Code.JOB_NOT_FOUND,
                f"There is no job {excerpt(job_id)}. GET /jobs lists them; one is kept for {self._keep_seconds:.0f} s "
                "after its end, and its model stays in GET /models.",
            )
        return job

    async def cancel(self, job_id: str) -> Job:
        """Does nothing to a job that has ended, or whose model is being committed to the store."""
        job = self.find(job_id)
        if task := self._tasks.get(job_id):
            if not task.cancelling():
                task.cancel()
            await asyncio.wait([task])
        return job

    async def stop(self) -> None:
        self._stopping = True
        await asyncio.gather(*map(self.cancel, list(self._tasks)))

    async def _run(self, job: Job, convert: _Convert, build: Path, cleanup: AsyncExitStack) -> None:
        async def record_model(model_id: str) -> None:
            """If the server is killed from here on, the next start asks the store whether the job succeeded."""
            await asyncio.wrap_future(self._writer.submit(self._write, replace(job, model=model_id)))

        try:
            async with cleanup:
                cleanup.callback(asyncio.create_task(_track_stage(job, build)).cancel)
                job.model = await convert(record_model)
        except GraphferryError as error:
            await self._finish(job, Status.FAILED, error)
        except asyncio.CancelledError:
            if self._stopping:
                await self._finish(job, Status.FAILED, _INTERRUPTED)
            else:
                await self._finish(job, Status.CANCELLED)
            raise
        else:
            await self._finish(job, Status.SUCCEEDED)
        finally:
            del self._tasks[job.id]

    async def _finish(self, job: Job, status: Status, error: GraphferryError | None = None) -> None:
        """Clients see the end only once it is on disk."""
        ended = _ended(job, status, error)
        await run_uncancelled(self._writer, self._write_end, ended)
        vars(job).update(vars(ended))

    def _write_end(self, job: Job) -> None:
        try:
            self._write(job)
        except OSError as fault:
            log.warning("The end of job %s could not be saved, so a restart may mark it failed: %s", job.id, fault)

    def _write(self, job: Job) -> None:
        text = json.dumps(asdict(job))  # orjson would refuse a lone surrogate in an error
        write_atomically(self._folder / f"{job.id}.json", text.encode())
        flush(self._folder)

    def _is_old(self, job: Job) -> bool:
        return job.finished is not None and time.time() > job.finished + self._keep_seconds

    def _expire(self) -> None:
        ended = sorted((job for job in self._jobs.values() if job.finished), key=lambda job: -(job.finished or 0))
        for place, job in enumerate(ended):
            if place >= MAX_FINISHED or self._is_old(job):
                del self._jobs[job.id]
                with suppress(OSError):
                    (self._folder / f"{job.id}.json").unlink()


def _ended(job: Job, status: Status, error: GraphferryError | None) -> Job:
    job = replace(job, stage=None) if status == Status.SUCCEEDED else replace(job, model=None)
    return replace(job, status=status, error=error.to_json() if error else None, finished=time.time())


def _was_published(job: Job, store_root: Path) -> bool:
    """Whether an interrupted job got as far as committing its model, with its name and batching setting."""
    if not job.model or not (store := StoreReader(store_root)).has(job.model):
        return False
    folder = store.folder(job.model)
    if job.batching not in (None, not folder.no_batching.exists()):
        return False
    if not job.name:
        return folder.keep.exists()
    if job.unique_name:
        return bool(given_name(job.name, store.names(job.model)))
    return any(f"{job.name}:{newest}" in store.names(job.model) for newest in store.versions(job.name)[-1:])


async def _track_stage(job: Job, build: Path) -> None:
    while True:
        await asyncio.sleep(_STAGE_SECONDS)
        if stage := stage_of(build):
            job.status, job.stage = Status.RUNNING, stage


def _read(path: Path) -> Job | None:
    try:
        fields = json.loads(path.read_bytes())
        return Job(**{**fields, "status": Status(fields["status"])})
    except (OSError, ValueError, TypeError, KeyError):
        log.warning("The record of job %s is damaged, and is left out.", path.stem)
        return None
