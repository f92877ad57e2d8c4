"""Real workers, with a backend that fails on demand."""

import asyncio
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from engine.backends.base import BACKENDS, Backend
from engine.errors import Code, GraphferryError
from engine.pool import children
from engine.pool.pool import Pool
from engine.scheduler.types import Servable
from engine.settings import EngineSettings

MODEL = Servable("model", "onnxruntime", {}, 0, batchable=True)
WORKER = "tests.engine.pool.faulty_worker"


@pytest.fixture
def with_pool(monkeypatch, tmp_path):
    monkeypatch.setitem(BACKENDS, "onnxruntime", replace(BACKENDS["onnxruntime"], worker_module=WORKER))

    async def run(scenario):
        pool = Pool(EngineSettings("cpu", 2, max_output_mb=1, confine=False, data_dir=tmp_path))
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
    spawn, refusals = children.spawn_untrusted, [OSError(24, "Too many open files")] * 2

    def reluctant(module, sockets, *arguments, sandbox):
        if not refusals:
            return spawn(module, sockets, *arguments, sandbox=sandbox)
        for each in sockets:
            each.close()
        raise refusals.pop()

    async def scenario(pool):
        monkeypatch.setattr(children, "spawn_untrusted", reluctant)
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


def test_a_model_that_cannot_be_opened_leaves_no_links_behind(with_pool, tmp_path):
    (source := tmp_path / "source").touch()
    broken = MODEL._replace(files={"source": str(source), "graph": str(tmp_path / "gone")})

    async def scenario(pool):
        with pytest.raises(GraphferryError, match="deleted"):
            await pool.run(broken, None)
        assert not list(tmp_path.glob("staging/*/*"))

    with_pool(scenario)


@pytest.mark.parametrize("one_model_per_process", [False, True])
def test_a_new_backend_needs_only_a_module_and_a_line_in_the_table(with_pool, monkeypatch, one_model_per_process):
    backend = Backend(
        "New", ("new", "new"), WORKER, (), supports_gpu=False, one_model_per_process=one_model_per_process
    )
    monkeypatch.setitem(BACKENDS, "new", backend)

    async def scenario(pool):
        default = await ask(pool, [1])
        models = [Servable(key, "new", {}, 0) for key in "aba"]
        outputs = [(await pool.run(model, {"x": np.array([3])})).outputs for model in models]
        assert [each["y"].item() for each in outputs] == [6, 6, 6]
        assert len({each["pid"].item() for each in (default, *outputs)}) == 2 + one_model_per_process

    with_pool(scenario)


def test_waiting_for_a_worker_to_exit_does_not_block_the_event_loop():
    async def scenario():
        child = children.Spawned(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(30)"]))
        waiting = asyncio.create_task(child.wait())
        await asyncio.sleep(0)
        child.kill()  # a loop that was blocked gets here only after the child has exited by itself
        assert await waiting == -signal.SIGKILL

    asyncio.run(scenario())
