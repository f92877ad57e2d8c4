"""All that needs Ray, on one cluster, since every node, actor and converter takes seconds to start.

The tests follow its life in order, starting before it has a head.
"""

import hashlib
import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

import engine
from tests.app.processes import eventually, is_gone
from tests.engine.pool import test_serving
from tests.engine.pool.servers import CONVERTER_FORKSERVER, TRIPLE, WORKER, PoolServer, named, server
from tests.support.cluster.nodes import loopback_cluster, suspended
from tests.support.models import one_node
from tests.support.parity import refusal
from tests.support.service import succeeded
from tests.support.stores import mark_unfinished

DEMAND = """
import json, sys
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import GetClusterResourceStateReply
head = GcsClient(sys.argv[1])
for _ in sys.stdin:
    state = GetClusterResourceStateReply.FromString(head.get_cluster_resource_state(60)).cluster_resource_state
    wanted = [each for constraint in state.cluster_resource_constraints for each in constraint.resource_requests]
    cpus = sum(each.count * each.request.resources_bundle["CPU"] for each in wanted)
    for_the_first_autoscaler = json.loads(head.internal_kv_get(b"autoscaler_resource_request", None, 60) or "[]")
    print(cpus + sum(bundle["CPU"] for bundle in for_the_first_autoscaler), flush=True)
"""


class ClusterServer(PoolServer):
    def members(self):
        return [node for node in self.cluster.nodes if named(node.family(), WORKER)]

    def grow_to(self, count, **how):
        if not self.cluster.nodes:
            self.cluster.add(head=True, cpus=0)
        for _ in range(count - len(self.members())):
            self.cluster.add(**how)
        return self.workers(count) if count else []

    def stock(self):
        if not self.service.client.get("/models/triple").is_success:
            succeeded(self.service.convert(TRIPLE, name="triple"))

    def ready(self):
        return eventually(lambda: self.service.client.get("/readyz").is_success)

    def busy_node(self, nodes):
        metrics = self.service.client.get("/metrics").text
        return next((node for node in nodes if f'_busy{{device="127.0.0.1/{node.id[:8]}/cpu"}} 1' in metrics), None)

    def unready(self, words):
        eventually(lambda: words in self.service.client.get("/readyz").text)
        return refusal(self.service.client.get("/readyz"), 503, "device_unavailable")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "log"


@pytest.fixture(scope="module")
def ray_server(tmp_path_factory, log):
    store, start = tmp_path_factory.mktemp("store"), tmp_path_factory.mktemp("start")
    (start / "engine.py").write_text("raise SystemExit('shadowed')")
    with loopback_cluster() as cluster, log.open("wb") as errors, ExitStack() as servers:

        def start_server():
            how = {"ready": "/healthz", "env": cluster.environment, "stderr": errors, "cwd": start}
            return servers.enter_context(server(store, "--ray", cluster.address, **how))

        made = ClusterServer(start_server(), store, cluster)
        made.start_server = start_server
        yield made
    print(log.read_text())  # noqa: T201
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="class")
def demand(ray_server):
    """How many CPUs the autoscaler is asked for."""
    ray_server.grow_to(0)
    command = [sys.executable, "-c", DEMAND, ray_server.cluster.address]
    with subprocess.Popen(
        command, env=ray_server.cluster.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as asker:

        def ask():
            asker.stdin.write(b"\n")
            asker.stdin.flush()
            return json.loads(asker.stdout.readline())

        yield ask
        asker.kill()


@pytest.fixture
def pool(ray_server):
    ray_server.grow_to(2)
    ray_server.stock()
    return ray_server


def holds_triple(node):
    """Its table makes it the only model of that size."""
    with suppress(FileNotFoundError):
        return any(abs(path.stat().st_size - len(TRIPLE)) < 10_000 for path in node.folder.glob("*/staging/*/**/*"))


def cached(node):
    return {path.name: (path.stat().st_ino, path.stat().st_size) for path in node.folder.glob("*/files/*")}


def test_it_says_that_the_head_is_missing(ray_server):
    assert "Start the head" in ray_server.unready("cannot be reached")


class TestDemand:
    def test_an_empty_cluster_is_asked_for_a_node_which_is_then_used(self, ray_server, demand):
        ray_server.unready("no node with CPUs")
        eventually(lambda: demand() == 1)
        ray_server.grow_to(1)
        ray_server.ready()
        ray_server.stock()
        assert ray_server.result("triple", [1, 2]) == [3, 6]
        (node,) = ray_server.members()
        assert cached(node)
        for path in node.folder.glob("*/files/*"):
            assert hashlib.sha256(path.read_bytes()).hexdigest() == path.name

    def test_a_backlog_is_demand_until_it_has_gone(self, ray_server, demand):
        workers = ray_server.grow_to(1)
        ray_server.stock()
        eventually(lambda: demand() == 0)
        with ray_server.flood(workers):
            eventually(lambda: demand() == 2)
        eventually(lambda: demand() == 0)


def test_a_node_whose_gpu_does_not_work_serves_on_its_cpu(ray_server, log):
    ray_server.grow_to(1)
    ray_server.grow_to(2, gpus=1)
    assert "cuda:0 is not used" in log.read_text()


class TestPoolOnTwoNodes(test_serving.TestPool):
    pass


def test_a_deleted_model_leaves_the_nodes(ray_server, pool):
    def files():
        return {name for node in ray_server.members() for name in cached(node)}

    before = files()
    model = succeeded(ray_server.service.convert(source := one_node("Sign", "float32", ["n"])))["id"]
    assert ray_server.result(model, [-5]) == [-1]
    assert hashlib.sha256(source).hexdigest() in files()
    assert ray_server.service.client.delete(f"/models/{model}").is_success
    eventually(lambda: files() <= before)


def test_a_node_finishes_a_verification(ray_server, pool):
    model = succeeded(ray_server.service.convert(source := one_node("Abs", "float32", ["n"])))
    mark_unfinished(ray_server.store, model["id"])
    assert succeeded(ray_server.service.convert(source)) == model
    assert ray_server.result(model["id"], [-5]) == [5]


def test_work_spreads_and_a_node_that_dies_under_load_costs_no_request_and_no_conversion(ray_server, pool):
    nodes, workers = ray_server.members(), ray_server.workers(2)
    jobs = [ray_server.start_endless_conversion(number) for number in (1, 2)]
    eventually(lambda: all(ray_server.job(job)["stage"] == "export" for job in jobs))
    assert [len(named(node.family(), CONVERTER_FORKSERVER)) for node in nodes] == [2, 2]  # with the forkserver itself
    with suspended(ray_server.converters()), ray_server.load("triple", 12) as answered:
        eventually(lambda: all(map(holds_triple, nodes)) and len(answered) > 100)
        with suspended(workers):
            victim = eventually(lambda: ray_server.busy_node(nodes))
            victim.kill()
        ray_server.workers(1)
        count = len(answered)
        eventually(lambda: len(answered) > count + 100 and len(ray_server.converters()) == 2)
    (survivor,) = ray_server.members()
    for job in jobs:
        assert ray_server.job(job)["status"] == "running"
        ray_server.service.client.delete(job)
    eventually(lambda: not ray_server.converters() and not list(survivor.folder.glob("*/staging/*/source")))


def test_a_node_with_another_version_is_refused(ray_server, log, tmp_path):
    ray_server.grow_to(1)
    ray_server.stock()
    for package in ("graphferry", "engine", "tests"):
        shutil.copytree(Path(engine.__file__).parents[1] / package, tmp_path / package)
    with (tmp_path / "engine/process/ipc.py").open("a") as source:
        source.write("# a later release\n")
    other = ray_server.cluster.add(PYTHONPATH=str(tmp_path))
    eventually(lambda: "Install the same graphferry" in log.read_text())
    assert not named(other.family(), WORKER)
    assert ray_server.result("triple", [5]) == [15]
    other.kill()


def test_nothing_listens_or_connects_beyond_loopback(ray_server):
    ray_server.grow_to(1)
    addresses = set()
    for process in ray_server.own() + [each for node in ray_server.cluster.nodes for each in node.family()]:
        with suppress(psutil.NoSuchProcess):
            addresses |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


def test_a_server_that_is_stopped_leaves_nothing_and_the_next_takes_its_nodes(ray_server):
    ray_server.grow_to(1)
    ray_server.stop_cleanly()
    ray_server.service = ray_server.start_server()
    ray_server.workers(1)


def test_without_its_head_it_is_not_ready_and_with_a_new_one_it_recovers(ray_server):
    ray_server.grow_to(1)
    ray_server.stock()
    assert ray_server.result("triple", [4]) == [12]
    (node,) = ray_server.members()
    before = cached(node)
    ray_server.cluster.nodes[0].kill()
    ray_server.unready("head is not answering")
    assert ray_server.service.client.get("/healthz").is_success
    assert succeeded(ray_server.service.client.get("/models/triple"))["names"] == ["triple:1"]
    ray_server.cluster.kill()  # Ray's other nodes do not survive a head that has lost its state
    returned = ray_server.cluster.add(head=True, name=node.folder.name)
    ray_server.workers(1)
    ray_server.ready()
    assert ray_server.result("triple", [4]) == [12]
    assert cached(returned) == before  # the model did not travel again


def test_nothing_outlives_a_server_that_is_killed(ray_server):
    family = ray_server.grow_to(1) + ray_server.own() + ray_server.processes("ray::Actor")
    assert len(family) >= 4
    ray_server.service.process.kill()
    eventually(lambda: all(map(is_gone, family)))
