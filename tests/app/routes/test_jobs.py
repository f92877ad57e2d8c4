import asyncio
import io
from contextlib import AsyncExitStack

import psutil
import pytest

from app.routes.convert.jobs import JobState
from engine.errors import GraphferryError
from engine.registry import jobs as engine_jobs
from engine.store.publication import Publication
from tests.app.processes import eventually, is_gone
from tests.support.models import from_source, mlp_file
from tests.support.service import children, serving, succeeded


def long_file():
    return from_source("for _ in range(1000000000000):\n    x = x + 1\nreturn x")


def start(service, model, prefer="respond-async", example=None, **fields):
    files = {"model": io.BytesIO(model)} | ({"example": io.BytesIO(example)} if example else {})
    return service.client.post("/convert", files=files, data=fields, headers={"Prefer": prefer})


def reaching(service, reply, *statuses):
    def state():
        job = succeeded(service.client.get(reply.headers["location"]))
        return job if job["status"] in statuses else None

    return eventually(state)


def ended(service, reply):
    return reaching(service, reply, "succeeded", "failed", "cancelled")


def test_a_job_stores_what_a_plain_request_would(service, mlp):
    reply = start(service, mlp_file(), "wait=1, Respond-Async", name="by-job")
    assert (reply.status_code, reply.headers["location"]) == (202, f"/jobs/{reply.json()['id']}")
    job = ended(service, reply)
    assert (job["status"], job["model"], job["error"], job["stage"]) == ("succeeded", mlp["id"], None, None)
    assert JobState(**job).model_dump().keys() == job.keys()
    assert service.client.get("/jobs").json()["jobs"][0] == job
    assert service.client.delete(reply.headers["location"]).json() == job
    assert succeeded(service.client.get("/models/by-job"))["id"] == mlp["id"]
    service.client.delete("/models/by-job")
    assert start(service, mlp_file(), "return=minimal").status_code == 200


def test_a_bad_form_is_refused_at_once_and_a_bad_model_fails_the_job(service):
    before = service.client.get("/jobs").json()
    for fields in ({"name": "no/slash"}, {"signature": "[1"}, {"runtime": "tvm"}, {"opset": "new"}, {"colour": "red"}):
        assert start(service, mlp_file(), **fields).json()["code"] == "bad_request"
    assert service.client.get("/jobs").json() == before
    job = ended(service, start(service, b"plain text"))
    assert (job["status"], job["error"]) == ("failed", service.convert(b"plain text").json())
    for method in ("GET", "DELETE"):
        reply = service.client.request(method, "/jobs/nothing")
        assert (reply.status_code, reply.json()["code"]) == (404, "job_not_found")


def test_jobs_are_bounded_cancelled_and_never_lost(tmp_path):
    flags = ("--device", "cpu", "--workers", "1", "--conversions", "1", "--max-jobs", "2")
    with serving(*flags, data_dir=tmp_path) as service:
        done = ended(service, start(service, mlp_file()))
        idle = set(children(service, "engine.convert.service.forkserver"))
        first = start(service, long_file(), example=b"[1.0]")
        assert reaching(service, first, "running")["stage"]
        converters = set(children(service, "engine.convert.service.forkserver")) - idle
        second = start(service, long_file(), example=b"[2.0]")
        assert second.json()["status"] == "queued"
        refused = start(service, mlp_file())
        assert (refused.status_code, refused.json()["code"]) == (503, "overloaded")

        cancelled = succeeded(service.client.delete(first.headers["location"]))
        assert cancelled["status"] == "cancelled"
        assert converters
        eventually(lambda: all(map(is_gone, converters)))
        reaching(service, second, "running")
        eventually(lambda: len(list(tmp_path.glob("staging/*/source"))) == 1)
        family = psutil.Process(service.process.pid).children(recursive=True)
        service.process.kill()
        eventually(lambda: all(map(is_gone, family)))

    with serving(*flags, data_dir=tmp_path) as service:
        killed, *earlier = service.client.get("/jobs").json()["jobs"]
        assert earlier == [cancelled, done]
        assert (killed["id"], killed["status"]) == (second.json()["id"], "failed")
        assert killed["error"]["code"] == "worker_crashed"
        assert [model["id"] for model in service.client.get("/models").json()["models"]] == [done["model"]]


def test_old_and_surplus_jobs_expire_and_a_stop_fails_the_unfinished(tmp_path, monkeypatch):
    async def quick(_):
        return "model"

    async def never(_):
        await asyncio.Event().wait()

    async def scenario():
        jobs = engine_jobs.Jobs(tmp_path, 8, 60)
        endless = await jobs.start(never, tmp_path, Publication(), AsyncExitStack())
        first, second, third = [await jobs.start(quick, tmp_path, Publication(), AsyncExitStack()) for _ in range(3)]
        while third.finished is None:  # its end is written in a thread
            await asyncio.sleep(0)
        assert jobs.newest_first() == [third, second, endless]
        second.finished -= 61
        for gone in (first, second):
            with pytest.raises(GraphferryError, match="no job"):
                jobs.find(gone.id)
        assert jobs.newest_first() == [third, endless]
        await jobs.stop()
        return [third, endless]

    monkeypatch.setattr(engine_jobs, "MAX_FINISHED", 2)
    kept = asyncio.run(scenario())
    assert {path.stem for path in tmp_path.iterdir()} == {job.id for job in kept}
    (tmp_path / f"{'0' * 24}.json").write_text("{")
    assert engine_jobs.Jobs(tmp_path, 8, 60).newest_first() == kept
    assert kept[1].status == "failed"
