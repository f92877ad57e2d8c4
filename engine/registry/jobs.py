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
from engine.store.folder import flush

log = logging.getLogger("graphferry")
MOST_FINISHED = 1000
_RECORD = re.compile(r"[0-9a-f]{24}\.json")
_STAGE_SECONDS = 0.05
_INTERRUPTED = GraphferryError(Code.WORKER_CRASHED, "The server stopped before this job ended. Send the model again.")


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
    """That the model is to be stored under."""
    created: float
    status: Status = Status.QUEUED
    stage: str | None = None
    """Where it is, or where it failed or was cancelled."""
    model: str | None = None
    error: dict[str, Any] | None = None
    finished: float | None = None


class Jobs:
    def __init__(self, folder: Path, most_unfinished: int, keep_seconds: float) -> None:
        self._folder, self._most_unfinished, self._keep_seconds = folder, most_unfinished, keep_seconds
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._stopping = False
        self._writer = ThreadPoolExecutor(1)
        """Flushing would stop the event loop. One thread keeps the writes in order."""
        self._starting = 0
        folder.mkdir(exist_ok=True)
        records = filter(None, (_read(path) for path in folder.iterdir() if _RECORD.fullmatch(path.name)))
        self._jobs = {job.id: job for job in sorted(records, key=lambda job: job.created)}
        for job in self._jobs.values():
            if job.finished is None:
                self._write_end(ended := _ended(job, Status.FAILED, _INTERRUPTED))
                self._jobs[job.id] = ended
        self._expire()

    def check_room(self) -> None:
        if (unfinished := len(self._tasks) + self._starting) >= self._most_unfinished:
            detail = f"{unfinished} jobs are unfinished. Retry later, cancel some, or raise --max-jobs."
            raise GraphferryError(Code.OVERLOADED, detail)

    async def start(
        self, convert: Callable[[], Awaitable[str]], build: Path, name: str | None, held: AsyncExitStack
    ) -> Job:
        """`convert` gives the model's id, and works in `build`. The job takes over `held`, and closes it at its end."""
        self.check_room()
        self._expire()
        job = Job(secrets.token_hex(12), name, time.time())
        self._starting += 1
        try:
            await asyncio.wrap_future(self._writer.submit(self._write, job))
        finally:
            self._starting -= 1
        self._jobs[job.id] = job
        self._tasks[job.id] = asyncio.create_task(self._run(job, convert, build, held.pop_all()))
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
        """A job that has ended stays as it is."""
        job = self.find(job_id)
        if task := self._tasks.get(job_id):
            if not task.cancelling():
                task.cancel()
            await asyncio.wait([task])
        return job

    async def stop(self) -> None:
        self._stopping = True
        await asyncio.gather(*map(self.cancel, list(self._tasks)))

    async def _run(self, job: Job, convert: Callable[[], Awaitable[str]], build: Path, held: AsyncExitStack) -> None:
        try:
            async with held:
                held.callback(asyncio.create_task(_follow(job, build)).cancel)
                job.model = await convert()
        except GraphferryError as error:
            await self._finish(job, Status.FAILED, error)
        except asyncio.CancelledError:
            if self._stopping:
                await self._finish(job, Status.FAILED, _INTERRUPTED)
            else:
                await self._finish(job, Status.CANCELLED)
            raise
        else:
            job.stage = None
            await self._finish(job, Status.SUCCEEDED)
        finally:
            del self._tasks[job.id]

    async def _finish(self, job: Job, status: Status, error: GraphferryError | None = None) -> None:
        """Clients see the end only once it is on disk."""
        ended = _ended(job, status, error)
        writing = asyncio.wrap_future(self._writer.submit(self._write_end, ended))
        while not writing.done():
            with suppress(asyncio.CancelledError):  # it is too late to cancel
                await asyncio.shield(writing)
        job.status, job.error, job.finished = ended.status, ended.error, ended.finished

    def _write_end(self, job: Job) -> None:
        try:
            self._write(job)
        except OSError as fault:
            log.warning("The end of job %s could not be saved, so a restart will mark it failed: %s", job.id, fault)

    def _write(self, job: Job) -> None:
        unfinished = self._folder / "unfinished"
        unfinished.write_text(json.dumps(asdict(job)))  # orjson would refuse a lone surrogate in an error
        flush(unfinished)
        unfinished.rename(self._folder / f"{job.id}.json")
        flush(self._folder)

    def _is_old(self, job: Job) -> bool:
        return job.finished is not None and time.time() > job.finished + self._keep_seconds

    def _expire(self) -> None:
        ended = sorted((job for job in self._jobs.values() if job.finished), key=lambda job: -(job.finished or 0))
        for place, job in enumerate(ended):
            if place >= MOST_FINISHED or self._is_old(job):
                del self._jobs[job.id]
                with suppress(OSError):
                    (self._folder / f"{job.id}.json").unlink()


def _ended(job: Job, status: Status, error: GraphferryError | None) -> Job:
    return replace(job, status=status, error=error.to_json() if error else None, finished=time.time())


async def _follow(job: Job, build: Path) -> None:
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
