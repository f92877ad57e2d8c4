"""The data plane as another transport, such as gRPC, would use it: with its own codec, and without HTTP."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from app.auth.access import Access
from app.dataplane.build_guard import BuildGuard
from app.dataplane.handler import DataPlane
from app.dataplane.types import EncodedResponse, InferRequest, RequestMeta, ResponseOptions
from app.http.middleware import AccessMiddleware
from app.routes.application import create_app
from app.settings import Settings
from app.telemetry.access_log import RouteLabel
from engine.errors import Code, GraphferryError
from engine.scheduler.types import InferResult, Servable
from engine.store.reader import StoredModel
from engine.tensors.ports import TensorSpec

SPECS = [TensorSpec("x", "uint8", ("n",))]
MODEL = StoredModel("id", Path(), "revision", SPECS, SPECS, Servable("", "onnxruntime", {}, 0))


class RawBytesCodec:
    decodes = 0

    def guess_model(self, store, meta, body):
        return MODEL

    def decode(self, store, meta, body, inline):
        self.decodes += 1
        return InferRequest(MODEL, {"x": np.frombuffer(body, np.uint8)}, None, 5, ResponseOptions(meta.model))

    def encode(self, options, result, inline):
        return EncodedResponse([options.model.encode(), result.outputs["x"].tobytes()])


class QueueOfOne(list):
    cancel = list.remove

    def submit(self, request):
        if self:
            raise GraphferryError(Code.OVERLOADED, "The queue is full.")
        self.append(request)

    def echo(self):
        request = self.pop()
        request.finish(InferResult(request.inputs, "cpu", 1.0, 2.0))


@pytest.fixture
def plane():
    store = SimpleNamespace(changes=[0], find_version=lambda _: (MODEL, 1))
    made = DataPlane(store, QueueOfOne(), Settings(max_body_mb=1).http_limits, BuildGuard(store, "revision", 1, None))
    made.codecs["raw"] = RawBytesCodec()
    return made


def start(plane, body):
    context = plane.access_log.begin(RouteLabel("RPC", "ModelInfer", "ModelInfer"), None, None)
    return plane.infer(RequestMeta("raw", "m"), body, context), context


def test_a_request_is_queued_with_its_deadline_answered_and_counted(plane):
    async def main():
        reply, context = start(plane, b"abc")
        assert plane.runner[0].deadline == plane.runner[0].arrived + 5
        plane.runner.echo()
        assert ((await reply).parts, context.timing) == ([b"m", b"abc"], (1, 2))
        plane.access_log.record(context, 200, b"")
        assert sum(plane.access_log.latencies["RPC", "ModelInfer", 200][:-1]) == 1

    asyncio.run(main())


def test_limits_shedding_and_cancellation_apply(plane):
    async def main():
        assert (await start(plane, bytes(2 << 20))[0]).code == Code.TOO_LARGE
        first, second, third = (start(plane, b"abc")[0] for _ in range(3))
        assert ((await second).code, (await third).code) == (Code.OVERLOADED, Code.OVERLOADED)
        assert plane.codecs["raw"].decodes == 2  # the third was refused without being decoded
        first.cancel()
        await asyncio.wait([first])
        assert not plane.runner

    asyncio.run(main())


def test_the_fastapi_route_of_v2_infers_by_itself(plane):
    app = AccessMiddleware(create_app(None, Settings(), plane, None, None).app, plane, Access(), int)
    plane.runner.submit = lambda request: request.finish(InferResult(request.inputs, "cpu"))
    tensor = {"name": "x", "datatype": "UINT8", "shape": [2], "data": [1, 2]}

    async def main():
        transport = httpx.ASGITransport(lambda scope, *channels: app(scope | {"state": {}}, *channels))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.post("/v2/models/m/versions/1/infer", json={"inputs": [tensor]})

    assert asyncio.run(main()).json()["outputs"] == [tensor]
