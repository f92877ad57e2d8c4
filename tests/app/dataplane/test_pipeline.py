import asyncio
import socket
from types import SimpleNamespace

import numpy as np
import pytest

from app.dataplane.processing.options import ProcessingOptions
from app.dataplane.processing.pipeline import Pipeline
from app.dataplane.types import InferRequest, ResponseOptions
from engine.pool.remote import Relay, RemotePool
from engine.processing.plan import Processing, TextPlan
from engine.settings import EngineSettings
from engine.tensors.ports import TensorSpec
from tests.engine.scheduler.rig import PLAIN, Rig


@pytest.mark.parametrize(("frontends", "callers", "max_queue"), [(4, 5, 1024), (1, 5, 16)])
def test_a_few_long_requests_to_a_slow_model_are_not_refused(tmp_path, frontends, callers, max_queue):
    ports = {"inputs": [TensorSpec("x", "int64", None)], "outputs": [TensorSpec("y", "int64", None)]}
    model = SimpleNamespace(processing=Processing(TextPlan({"x": "ids"})), servable=PLAIN, build=tmp_path, **ports)
    pool, numbers = Rig(max_queue=max_queue), range(1, 71)
    pool.warm_up(PLAIN, lambda rows: 9)

    async def tokenise(_values, metadata, *_):
        return {"rows": [np.full((2, 1), int(text)) for _, (text,) in metadata[1]]}

    def frontend():
        ours, theirs = socket.socketpair()
        Relay(theirs, pool.scheduler, lambda: None)
        pipeline = Pipeline(RemotePool(ours, lambda: None), EngineSettings(max_queue=max_queue))
        pipeline._tokenisers.call = tokenise
        return pipeline

    def request():
        options = ResponseOptions("")
        options.processing = ProcessingOptions("text")
        return InferRequest(model, {"text": [np.array([str(n)], object) for n in numbers]}, None, None, options)

    async def scenario():
        pipelines = [frontend() for _ in range(frontends)]
        tasks = [asyncio.create_task(pipelines[at % frontends].run(request())) for at in range(callers)]
        while not all(task.done() for task in tasks):
            await asyncio.sleep(0)
            pool.scheduler.cancel(*pool.submit(1))  # a small request is not refused either
            for worker in pool.workers:
                if worker.slots[0]:
                    pool.finish(worker, seconds=lambda rows: 9)
        assert [task.result().outputs["y"].ravel().tolist() for task in tasks] == [[-n for n in numbers]] * callers

    asyncio.run(scenario())
