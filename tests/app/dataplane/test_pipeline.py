import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from app.dataplane.processing.options import ProcessingOptions
from app.dataplane.processing.pipeline import Pipeline
from app.dataplane.types import InferRequest, ResponseOptions
from engine.processing.plan import Processing, TextPlan
from engine.scheduler.queue import SHORT_QUEUE
from engine.scheduler.types import InferResult, Servable
from engine.settings import EngineSettings
from engine.tensors.ports import TensorSpec


@pytest.mark.parametrize(("max_queue", "limit"), [(1024, SHORT_QUEUE), (16, 16)])
def test_a_few_long_requests_do_not_fill_the_queue(tmp_path, max_queue, limit):
    specs, queue = [TensorSpec("ids", "int64", None)], []
    plan, servable = Processing(TextPlan({"ids": "ids"})), Servable("", "", {}, 0)
    model = SimpleNamespace(processing=plan, inputs=specs, outputs=specs, servable=servable, build=tmp_path)
    pipeline = Pipeline(SimpleNamespace(submit=queue.append), EngineSettings(max_queue=max_queue))

    async def tokenise(_values, metadata, *_):
        return {"rows": [np.full((2, 1), int(text)) for _, (text,) in metadata[1]]}

    def request():
        options = ResponseOptions("")
        options.processing = ProcessingOptions("text")
        return InferRequest(model, {"text": [np.array([str(n)], object) for n in range(200)]}, None, None, options)

    async def scenario():
        tasks = []
        while len(tasks) < 5 or not all(task.done() for task in tasks):
            tasks += [asyncio.create_task(pipeline.run(request()))] if len(tasks) < 5 else []
            await asyncio.sleep(0)
            assert len(queue) < limit
            if queue:
                (row := queue.pop(0)).finish(InferResult(dict(row.inputs), "cpu"))
        assert [task.result().outputs["ids"].ravel().tolist() for task in tasks] == [[*range(200)]] * 5

    pipeline._tokenisers.call = tokenise
    asyncio.run(scenario())
