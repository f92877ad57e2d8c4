"""Real workers, with a runtime that fails on demand."""

import asyncio

import numpy as np
import pytest

from engine.errors import Code, GraphferryError
from engine.pool import local
from engine.pool.pool import Pool
from engine.scheduler.types import Servable
from engine.settings import EngineSettings

MODEL = Servable("model", "onnxruntime", {}, 0, batchable=True)


@pytest.fixture
def with_pool(monkeypatch):
    monkeypatch.setattr(local, "_ONNX_WORKER", "tests.engine.pool.faulty_worker")

    async def run(scenario):
        pool = Pool(EngineSettings("cpu", 2, max_output_mb=1, confine=False))
        await pool.start()
        try:
            await scenario(pool)
        finally:
            await pool.stop()

    return lambda scenario: asyncio.run(run(scenario))


async def ask(pool, x):
    return (await pool.run(MODEL, {"x": np.array(x)})).outputs


def test_a_device_assert_restarts_that_worker_alone(with_pool):
    async def pids(pool):
        while pool.scheduler.workers < 2:
            await asyncio.sleep(0.01)
        answers = await asyncio.gather(*(ask(pool, [[1] * width]) for width in range(1, 17)))
        return {answer["pid"].item() for answer in answers}

    async def scenario(pool):
        before = await pids(pool)
        with pytest.raises(GraphferryError, match="device assert") as failure:
            await ask(pool, [-1])
        after = await pids(pool)
        assert failure.value.code == Code.MODEL_FAILED
        assert (len(before), len(after), len(before & after)) == (2, 2, 1)

    with_pool(scenario)


def test_a_worker_returns_once_the_system_can_start_one_again(with_pool, monkeypatch):
    spawn, refusals = local.spawn_guarded, [OSError(24, "Too many open files")] * 2

    def reluctant(module, sockets, *arguments, cell):
        if not refusals:
            return spawn(module, sockets, *arguments, cell=cell)
        for each in sockets:
            each.close()
        raise refusals.pop()

    async def scenario(pool):
        monkeypatch.setattr(local, "spawn_untrusted", reluctant)
        with pytest.raises(GraphferryError, match="device assert"):
            await ask(pool, [-1])
        async with asyncio.timeout(120):
            while pool.scheduler.workers < 2:
                await asyncio.sleep(0.01)
        assert not refusals

    with_pool(scenario)


def test_a_request_too_large_for_memory_runs_in_parts_and_one_too_large_to_answer_names_the_limit(with_pool):
    async def scenario(pool):
        assert (await ask(pool, range(19)))["y"].tolist() == list(range(0, 38, 2))
        for shape in ((1, 200_000), (8, 20_000)):
            with pytest.raises(GraphferryError, match="--max-output-mb"):
                await ask(pool, np.ones(shape))
        assert pool.scheduler.snapshot().devices["cpu"].usage.restarts == 0

    with_pool(scenario)
