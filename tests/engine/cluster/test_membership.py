"""One server, which outlives its nodes and its head. The tests follow its life, starting before there is a cluster."""

import hashlib
import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import engine
from benchmarks.cluster.nodes import loopback_cluster, suspended
from benchmarks.service import serving, succeeded
from engine.convert.job import run_job
from engine.options import Options
from engine.store.folder import Order
from engine.store.store import Store
from tests.app.processes import eventually, is_gone
from tests.engine.pool.back_ends import TEMPLATE, TRIPLE, WORKER, BackEnd, know_the_operators, named
from tests.parity import refusal

DEMAND = """
import json, sys
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import GetClusterResourceStateReply
head = GcsClient(sys.argv[1])
for _ in sys.stdin:
    state = GetClusterResourceStateReply.FromString(head.get_cluster_resource_state()).cluster_resource_state
    wanted = [each for constraint in state.cluster_resource_constraints for each in constraint.resource_requests]
    cpus = sum(each.count * each.request.resources_bundle["CPU"] for each in wanted)
    for_the_first_autoscaler = json.loads(head.internal_kv_get(b"autoscaler_resource_request", None) or "[]")
    print(cpus + sum(bundle["CPU"] for bundle in for_the_first_autoscaler), flush=True)
"""


def stock(root):
    """Converted here, so that no node needs a converter for it."""
    store, order = Store(root), Order(hashlib.sha256(TRIPLE).hexdigest(), [], Options())
    staged = store.stage()
    staged.source.write_bytes(TRIPLE)
    staged.write_request(order)
    staged.build(1).mkdir()
    run_job(staged, staged.build(1))
    store.add(order.id, staged, "triple")
    store.close()
    know_the_operators(root)


class Life(BackEnd):
    def members(self):
        return [node for node in self.cluster.nodes if named(node.family(), WORKER)]

    def grow_to(self, count, **how):
        if not self.cluster.nodes:
            self.cluster.add(head=True, cpus=0)
        for _ in range(count - len(self.members())):
            self.cluster.add(**how)
        return self.workers(count) if count else []

    def unready(self, words):
        eventually(lambda: words in self.service.client.get("/readyz").text)
        return refusal(self.service.client.get("/readyz"), 503, "device_unavailable")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "log"


@pytest.fixture(scope="module")
def life(tmp_path_factory, log):
    stock(store := tmp_path_factory.mktemp("store"))
    (start := tmp_path_factory.mktemp("start")).joinpath("engine.py").write_text("raise SystemExit('shadowed')")
    with loopback_cluster() as cluster, log.open("wb") as errors:
        popen = {"env": cluster.environment, "stderr": errors, "cwd": start}
        with serving("--ray", cluster.address, data_dir=store, ready="/healthz", **popen) as service:
            yield Life(service, cluster)
    print(log.read_text())  # noqa: T201
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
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


def cached(node):
    return {path.name: (path.stat().st_ino, path.stat().st_size) for path in node.folder.glob("*/files/*")}


def test_it_says_that_the_head_is_missing(life):
    assert "Start the head" in life.unready("cannot be reached")


def test_an_empty_cluster_is_asked_for_a_node_which_is_then_used(life, demand):
    life.unready("no node with CPUs")
    eventually(lambda: demand() == 1)
    life.grow_to(1)
    assert life.service.client.get("/readyz").is_success
    assert life.result("triple", [1, 2]) == [3, 6]
    (node,) = life.members()
    assert cached(node)
    for path in node.folder.glob("*/files/*"):
        assert hashlib.sha256(path.read_bytes()).hexdigest() == path.name


def test_a_backlog_is_demand_until_it_has_gone(life, demand):
    workers = life.grow_to(1)
    eventually(lambda: demand() == 0)
    with life.load("triple", 12), suspended(workers):
        eventually(lambda: demand() == 2)
    eventually(lambda: demand() == 0)


def test_a_node_whose_gpu_does_not_work_serves_on_its_cpu(life, log):
    life.grow_to(1)
    life.grow_to(2, gpus=1)
    assert "Using the CPU" in log.read_text()


def test_work_spreads_and_a_node_that_dies_under_load_costs_no_request_and_no_conversion(life):
    life.grow_to(2)
    victim, survivor = life.members()
    jobs = [life.start_endless_conversion(number) for number in (1, 2)]
    eventually(lambda: all(life.job(job)["stage"] == "export" for job in jobs))
    assert [len(named(node.family(), TEMPLATE)) for node in (victim, survivor)] == [2, 2]  # with the template itself
    is_busy = f'graphferry_workers_busy{{device="127.0.0.1/{victim.id[:8]}/cpu"}} 1'
    with suspended(life.converters()), life.load("triple", 16) as answered:
        eventually(lambda: list(survivor.folder.glob("*/staging/*/graph")) and len(answered) > 100)
        with suspended(named(victim.family(), WORKER)):
            eventually(lambda: is_busy in life.service.client.get("/metrics").text)
            victim.kill()
        life.workers(1)
        count = len(answered)
        eventually(lambda: len(answered) > count + 100 and len(life.converters()) == 2)
    for job in jobs:
        assert life.job(job)["status"] == "running"
        life.service.client.delete(job)
    eventually(lambda: not life.converters() and not list(survivor.folder.glob("*/staging/*/source")))


def test_a_node_with_another_version_is_refused(life, log, tmp_path):
    life.grow_to(1)
    for package in ("engine", "benchmarks"):
        shutil.copytree(Path(engine.__file__).parents[1] / package, tmp_path / package)
    with (tmp_path / "engine/pool/wire.py").open("a") as source:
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


def test_without_its_head_it_is_not_ready_and_with_a_new_one_it_recovers(life):
    life.grow_to(1)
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
    assert life.service.client.get("/readyz").is_success
    assert life.result("triple", [4]) == [12]
    assert cached(returned) == before  # the model did not travel again


def test_nothing_outlives_a_server_that_is_killed(life):
    family = life.grow_to(1) + life.own() + life.processes("ray::Actor")
    assert len(family) >= 4
    life.service.process.kill()
    eventually(lambda: all(map(is_gone, family)))
