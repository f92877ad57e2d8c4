"""Real workers, as the server starts them."""

import asyncio

import numpy as np
import pytest
import torch

from engine.errors import Code, GraphferryError
from tests.gpu.cases import HARD, tokens
from tests.support.gpu import build, pool_on


@pytest.fixture(scope="module")
def encoder(tmp_path_factory, runtime):
    path, example = tmp_path_factory.mktemp("encoder") / "model.pt", tokens(2)
    path.write_bytes(HARD["encoder"][0](*example))
    built, reference = build(path, example, runtime), torch.jit.load(path)

    async def check(pool, given, device):
        answer = await pool.run(built.servable, built.feed(given))
        np.testing.assert_allclose(answer.outputs["output"], reference(*given).detach(), 1e-4, 1e-4)
        assert answer.device == device
        return answer

    return built, check


def test_each_caller_gets_its_own_rows(encoder, runtime, device):
    built, check = encoder
    assert built.servable.batchable == (runtime == "onnxruntime")

    async def run():
        async with pool_on(device) as pool:
            for callers in (1, 2, 3, 7, 40) * 6:
                await asyncio.gather(*(check(pool, tokens(1 + n % 3), device) for n in range(callers)))
            statuses = [check.status for check in pool.device_checks.of(built.servable.key)]
            assert statuses == ([] if device == "cpu" else ["passed"])

    asyncio.run(run())


def test_an_index_out_of_range_fails_alone_and_the_device_goes_on(encoder, device):
    """In PyTorch on a GPU that is a device assert, after which the worker is replaced."""
    built, check = encoder

    async def run():
        async with pool_on(device) as pool:
            for _ in range(6):
                await check(pool, tokens(1), device)
            with pytest.raises(GraphferryError) as raised:
                await pool.run(built.servable, built.feed([tokens(1)[0] + 30]))
            assert raised.value.code == Code.MODEL_FAILED
            await check(pool, tokens(1), device)

    asyncio.run(run())


def test_running_out_of_memory_is_answered_and_survived(encoder, device):
    built, check = encoder
    if device == "cpu":
        pytest.skip("The limit is that of a GPU's memory.")

    async def run():
        async with pool_on(device, gpu_memory_mb=256) as pool:
            with pytest.raises(GraphferryError) as raised:
                # One row, since the pool would halve more until they fit.
                await pool.run(built.servable, built.feed([torch.randint(30, (1, 5_000_000))]))
            assert raised.value.code == Code.LIMIT_EXCEEDED
            await check(pool, tokens(2), device)

    asyncio.run(run())
