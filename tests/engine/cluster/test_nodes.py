"""How the pool follows Ray's list of nodes. The actors' agents and supervisors run in this process, so that the test can be Ray and its clock."""

import asyncio
import time
from types import SimpleNamespace

import numpy as np
import pytest

from engine.backends.onnxruntime.optimised_cache import cache_folder_name
from engine.cluster import pool as cluster_pool
from engine.cluster.discovery import NodeInfo
from engine.cluster.on_node.agent import NodeAgent
from engine.cluster.on_node.supervisor import WorkerSupervisor
from engine.cluster.transport.stream import socket_pair
from engine.errors import GraphferryError
from engine.scheduler.types import Servable
from engine.settings import EngineSettings
from tests.support.models import one_node

IDLE_SECONDS = 1000


class Rig:
    """Stands in for the connection."""

    is_answering = True

    def __init__(self, tmp_path):
        self.driver, self.infos, self.actors, self.skipped = SimpleNamespace(tell=lambda *_: None), [], [], 0
        (graph := tmp_path / "model.onnx").write_bytes(one_node("Neg", "float32", ["n"]))
        self.model = Servable("key", "onnxruntime", {"graph": str(graph)}, 100)

    def connect(self, _, on_nodes):
        self.list_nodes = lambda: on_nodes(self.infos)
        return self

    def open(self, node, resources):
        ours, theirs = socket_pair()
        self.actors.append((node, WorkerSupervisor(theirs, None) if resources else NodeAgent(theirs)))
        return ours

    async def lost(self):
        await asyncio.Event().wait()

    async def stop(self):
        while asyncio.all_tasks() - {asyncio.current_task(), self.test}:  # the workers are being killed
            await asyncio.sleep(0.01)

    async def until(self, workers, *names):
        self.infos = [NodeInfo(name, "here", 1, 0) for name in names] or self.infos
        async with asyncio.timeout(120):
            while True:
                await asyncio.sleep(0.02)
                self.list_nodes()
                if self.pool.scheduler.workers == workers:
                    return

    async def negates(self):
        answer = await self.pool.run(self.model, {"x": np.float32([1, 2])})
        return answer.outputs["y"].tolist() == [-1, -2]


@pytest.fixture
def run(tmp_path, monkeypatch):
    rig = Rig(tmp_path)
    monkeypatch.setenv("GRAPHFERRY_NODE_DIR", str(tmp_path / "nodes"))
    monkeypatch.setattr(cluster_pool, "DriverConnection", rig.connect)
    monkeypatch.setattr(cluster_pool, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + rig.skipped))

    async def run_pool(scenario):
        rig.test = asyncio.current_task()
        rig.pool = cluster_pool.ClusterPool(EngineSettings(ray="auto", ray_idle=IDLE_SECONDS))
        await rig.pool.start()
        try:
            await scenario(rig)
        finally:
            await rig.pool.stop()

    return lambda scenario: asyncio.run(run_pool(scenario))


def test_idle_nodes_but_one_are_let_go_and_taken_back_when_they_are_needed(run):
    async def scenario(rig):
        await rig.until(2, "a", "b")
        assert await rig.negates()
        (used,) = (place for place, state in rig.pool.scheduler.snapshot().devices.items() if state.sessions)
        rig.skipped = 2 * IDLE_SECONDS
        await rig.until(1)
        for _ in range(5):
            await rig.until(1)
        assert list(rig.pool.scheduler.snapshot().devices) == [used]
        rig.skipped, rig.pool.waiting_conversions = 0, 1
        await rig.until(2)

    run(scenario)


def test_an_actor_that_dies_alone_is_replaced_and_its_request_answered(run):
    async def scenario(rig):
        await rig.until(1, "a")
        request = asyncio.create_task(rig.negates())
        await asyncio.sleep(0)
        rig.actors[-1][1]._server.close()
        assert await request
        assert [type(actor) for _, actor in rig.actors] == [NodeAgent, WorkerSupervisor, WorkerSupervisor]

    run(scenario)


def test_requests_wait_a_while_for_a_node_and_are_then_refused(run):
    async def scenario(rig):
        early = asyncio.create_task(rig.negates())
        await rig.until(1, "a")
        assert await early
        rig.infos = [NodeInfo("head", "here", 0, 0)]
        await rig.until(0)
        rig.skipped = 60
        with pytest.raises(GraphferryError, match="no node with CPUs"):
            await rig.negates()

    run(scenario)


def test_a_deleted_model_leaves_the_cache_once_it_is_unloaded(run, tmp_path):
    async def scenario(rig):
        await rig.until(1, "a")
        assert await rig.negates()
        (cached,) = tmp_path.glob("nodes/*/files/*")
        (remains := tmp_path / "remains").mkdir()
        (tmp_path / "model.onnx").rename(remains / "model.onnx")
        rig.pool.forget(remains, (may_go := asyncio.Event()).set)
        await may_go.wait()
        assert await rig.negates()
        assert cached.exists()
        rig.pool.scheduler.unload(rig.model, for_good=True)
        async with asyncio.timeout(120):
            while cached.exists():
                await asyncio.sleep(0.02)

    run(scenario)


def test_an_optimised_cache_goes_only_to_the_kind_of_cpu_that_made_it(run, tmp_path):
    async def scenario(rig):
        await rig.until(1, "a")
        (node,) = rig.pool.nodes()
        for name in ("cpu-000000000000", cache_folder_name()):
            (tmp_path / name).mkdir()
            (tmp_path / name / "model.onnx").write_text(name)
            model = rig.model._replace(files=rig.model.files | {"prepared": str(tmp_path / "cpu-000000000000/model.onnx")})  # fmt: skip
            assert list((await node.send_model(node.lease(), model, "cuda:0")).files) == ["graph"]
            there = await node.send_model(node.lease(), model, "cpu")
            assert ("prepared" in there.files) == (name == cache_folder_name())
        assert [path.read_text() for path in tmp_path.glob("nodes/*/staging/*/prepared/*")] == [cache_folder_name()]

    run(scenario)
