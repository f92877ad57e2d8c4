"""Sequences on the workers of a cluster's nodes."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

from engine.backends.state import StatePlan
from engine.errors import GraphferryError
from engine.scheduler.types import SequenceRequest
from engine.tensors.ports import TensorSpec
from tests.engine.cluster.test_nodes import run  # noqa: F401
from tests.support.onnx_models import parsed


def test_only_the_sequences_of_a_lost_node_are_lost(run):  # noqa: F811
    async def scenario(rig):
        Path(rig.model.files["graph"]).write_bytes(parsed("(float[1] x, float[1] h) => (float[1] g) { g = Add(x, h) }"))
        model = rig.model._replace(state=StatePlan({"h": "g"}, [TensorSpec(name, "float32", (1,)) for name in "xh"]).to_json())  # fmt: skip

        async def step(number, start=False):
            future, inputs = asyncio.Future(), {"x": np.float32([number])}
            request = SequenceRequest(model, inputs, ["g"], future.set_result, None, ("", "m", number), 1, start, False)
            rig.pool.scheduler.submit(request)
            return (await future).outputs["g"].item()

        await rig.until(1, "first")
        assert [await step(1, start=True), await step(1), await step(1)] == [1, 2, 3]
        await rig.until(2, "first", "second")
        rig.pool.scheduler.unload(model, for_good=False)
        assert [await step(10, start=True), await step(1), await step(10)] == [10, 4, 20]
        await rig.until(1, "second")
        assert await step(10) == 30
        with pytest.raises(GraphferryError, match="node has gone"):
            await step(1)

    run(scenario)
