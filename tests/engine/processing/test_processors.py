import asyncio

import numpy as np
import psutil
import pytest

from engine.errors import GraphferryError
from engine.processing import processors
from engine.processing.plan import ImagePlan
from engine.settings import EngineSettings
from tests.support.processing import photo, saved


def test_a_hung_processor_is_replaced_while_its_queue_stays_bounded(monkeypatch):
    async def scenario():
        monkeypatch.setattr(processors, "usable_cores", lambda: 1)
        pool = processors.Processors("images", EngineSettings(max_queue=2))

        def call(width):
            values = {"image": np.frombuffer(saved(photo(width)), np.uint8)}
            return asyncio.create_task(pool.call(values, (ImagePlan(), "It", False), 0))

        try:
            await call(1)
            (process,) = (each for each in psutil.Process().children() if "engine.processing.process" in each.cmdline())
            process.suspend()
            with monkeypatch.context() as patch:
                patch.setattr(processors, "_JOB_SECONDS", 0.2)
                hung, left, waiting, excess = map(call, (2, 3, 4, 5))
                await asyncio.sleep(0)
            left.cancel()
            with pytest.raises(GraphferryError, match="2 requests are waiting"):
                await excess
            with pytest.raises(GraphferryError, match="took more than"):
                await hung
            assert (await waiting)["pixels"].shape == (3, 30, 4)
        finally:
            pool.stop()

    asyncio.run(scenario())
