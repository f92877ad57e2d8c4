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
from tests.engine.pool import test_back_ends
from tests.engine.pool.back_ends import TEMPLATE, TRIPLE, WORKER, BackEnd, named, server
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


class Life(BackEnd):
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
def life(tmp_path_factory, log):
    store, start = tmp_path_factory.mktemp("store"), tmp_path_factory.mktemp("start")
    (start / "engine.py").write_text("raise SystemExit('shadowed')")
    with loopback_cluster() as cluster, log.open("wb") as errors, ExitStack() as servers:

        def start_server():
            how = {"ready": "/healthz", "env": cluster.environment, "stderr": errors, "cwd": start}
            return servers.enter_context(server(store, "--ray", cluster.address, **how))

        made = Life(start_server(), store, cluster)
        made.start_server = start_server
        yield made
    print(log.read_text())  # noqa: T201
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="class")
def demand(life):
    """How many CPUs the autoscaler is asked for."""
    life.grow_to(0)
    command = [sys.executable, "-c", DEMAND, life.cluster.address]
    with subprocess.Popen(
        command, env=life.cluster.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as asker:

        def ask():
            asker.stdin.write(b"\n")
            asker.stdin.flush()
            return json.loads(asker.stdout.readline())

        yield ask
        asker.kill()


@pytest.fixture
def pool(life):
    life.grow_to(2)
    life.stock()
    return life


def holds_triple(node):
    """Its table makes it the only model of that size."""
    with suppress(FileNotFoundError):
        return any(abs(path.stat().st_size - len(TRIPLE)) < 10_000 for path in node.folder.glob("*/staging/*/**/*"))


def cached(node):
    return {path.name: (path.stat().st_ino, path.stat().st_size) for path in node.folder.glob("*/files/*")}


def test_it_says_that_the_head_is_missing(life):
    assert "Start the head" in life.unready("cannot be reached")


class TestDemand:
    def test_an_empty_cluster_is_asked_for_a_node_which_is_then_used(self, life, demand):
        life.unready("no node with CPUs")
        eventually(lambda: demand() == 1)
        life.grow_to(1)
        life.ready()
        life.stock()
        assert life.result("triple", [1, 2]) == [3, 6]
        (node,) = life.members()
        assert cached(node)
        for path in node.folder.glob("*/files/*"):
            assert hashlib.sha256(path.read_bytes()).hexdigest() == path.name

    def test_a_backlog_is_demand_until_it_has_gone(self, life, demand):
        workers = life.grow_to(1)
        life.stock()
        eventually(lambda: demand() == 0)
        with life.flood(workers):
            eventually(lambda: demand() == 2)
        eventually(lambda: demand() == 0)


def test_a_node_whose_gpu_does_not_work_serves_on_its_cpu(life, log):
    life.grow_to(1)
    life.grow_to(2, gpus=1)
    assert "Using the CPU" in log.read_text()


class TestPoolOnTwoNodes(test_back_ends.TestPool):
    pass


def test_a_deleted_model_leaves_the_nodes(life, pool):
    def files():
        return {name for node in life.members() for name in cached(node)}

    before = files()
    model = succeeded(life.service.convert(source := one_node("Sign", "float32", ["n"])))["id"]
    assert life.result(model, [-5]) == [-1]
    assert hashlib.sha256(source).hexdigest() in files()
    assert life.service.client.delete(f"/models/{model}").is_success
    eventually(lambda: files() <= before)


def test_a_node_finishes_a_verification(life, pool):
    model = succeeded(life.service.convert(source := one_node("Abs", "float32", ["n"])))
    mark_unfinished(life.store, model["id"])
    assert succeeded(life.service.convert(source)) == model
    assert life.result(model["id"], [-5]) == [5]


def test_work_spreads_and_a_node_that_dies_under_load_costs_no_request_and_no_conversion(life, pool):
    nodes, workers = life.members(), life.workers(2)
    jobs = [life.start_endless_conversion(number) for number in (1, 2)]
    eventually(lambda: all(life.job(job)["stage"] == "export" for job in jobs))
    assert [len(named(node.family(), TEMPLATE)) for node in nodes] == [2, 2]  # with the template itself
    with suspended(life.converters()), life.load("triple", 12) as answered:
        eventually(lambda: all(map(holds_triple, nodes)) and len(answered) > 100)
        with suspended(workers):
            victim = eventually(lambda: life.busy_node(nodes))
            victim.kill()
        life.workers(1)
        count = len(answered)
        eventually(lambda: len(answered) > count + 100 and len(life.converters()) == 2)
    (survivor,) = life.members()
    for job in jobs:
        assert life.job(job)["status"] == "running"
        life.service.client.delete(job)
    eventually(lambda: not life.converters() and not list(survivor.folder.glob("*/staging/*/source")))


def test_a_node_with_another_version_is_refused(life, log, tmp_path):
    life.grow_to(1)
    life.stock()
    for package in ("engine", "tests"):
        shutil.copytree(Path(engine.__file__).parents[1] / package, tmp_path / package)
    with (tmp_path / "engine/process/ipc.py").open("a") as source:
        source.write("# a later release\n")
    other = life.cluster.add(PYTHONPATH=str(tmp_path))
    eventually(lambda: "Install the same graphferry" in log.read_text())
    assert not named(other.family(), WORKER)
    assert life.result("triple", [5]) == [15]
    other.kill()


def test_nothing_listens_or_connects_beyond_loopback(life):
    life.grow_to(1)
    addresses = set()
    for process in life.own() + [each for node in life.cluster.nodes for each in node.family()]:
        with suppress(psutil.NoSuchProcess):
            addresses |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


def test_a_server_that_is_stopped_leaves_nothing_and_the_next_takes_its_nodes(life):
    life.grow_to(1)
    life.stop_cleanly()
    life.service = life.start_server()
    life.workers(1)


def test_without_its_head_it_is_not_ready_and_with_a_new_one_it_recovers(life):
    life.grow_to(1)
    life.stock()
    assert life.result("triple", [4]) == [12]
    (node,) = life.members()
    before = cached(node)
    life.cluster.nodes[0].kill()
    life.unready("head is not answering")
    assert life.service.client.get("/healthz").is_success
    assert succeeded(life.service.client.get("/models/triple"))["names"] == ["triple:1"]
    life.cluster.kill()  # Ray's other nodes do not survive a head that has lost its state
    returned = life.cluster.add(head=True, name=node.folder.name)
    life.workers(1)
    life.ready()
    assert life.result("triple", [4]) == [12]
    assert cached(returned) == before  # the model did not travel again


def test_nothing_outlives_a_server_that_is_killed(life):
    family = life.grow_to(1) + life.own() + life.processes("ray::Actor")
    assert len(family) >= 4
    life.service.process.kill()
    eventually(lambda: all(map(is_gone, family)))
