"""The pool whose workers are on a Ray cluster. It follows nodes as they come and go, and reconnects to the head."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

from engine.backends.base import BACKENDS
from engine.cluster.autoscaling import Bundle, Demand
from engine.cluster.connection import DriverConnection, probe
from engine.cluster.discovery import POLL_SECONDS, NodeInfo, ResourceRequest, resource_requests
from engine.cluster.node import NodeHandle
from engine.cluster.transport.files import Digests
from engine.cluster.transport.rpc import LostError
from engine.cluster.worker import ActorHandle
from engine.errors import Code, GraphferryError
from engine.pool.pool import MAX_RETRY_SECONDS, Pool, WorkerHandle
from engine.scheduler.workers import WorkerSpec
from engine.settings import RAY_AUTO, EngineSettings

log = logging.getLogger("graphferry")
_REFUSED_SECONDS = 5
_GRACE_SECONDS = 30
"""For this long after the last worker was lost, requests wait for another. After that they are refused."""


@dataclass(eq=False)
class _NodeState:
    """A node in use, with those of its actors whose workers are up."""

    node: NodeHandle
    actors: dict[ActorHandle, WorkerSpec] = field(default_factory=dict)

    def is_idle_since(self, moment: float) -> bool:
        is_busy = any(worker.is_busy for actor in self.actors for worker in actor.workers.values())
        return self.node.used < moment and not is_busy and not self.node.conversions


class ClusterPool(Pool):
    def __init__(self, settings: EngineSettings) -> None:
        if not find_spec("ray"):
            detail = "--ray needs Ray, which is not installed. In graphferry's checkout, run: pip install '.[ray]'"
            raise GraphferryError(Code.DEVICE_UNAVAILABLE, detail)
        if ":" in settings.device:
            detail = "With --ray, Ray assigns the GPUs. Use --device cuda, and CUDA_VISIBLE_DEVICES on each node."
            raise GraphferryError(Code.DEVICE_UNAVAILABLE, detail)
        super().__init__(settings)
        self._address = settings.ray or RAY_AUTO
        self._connection: DriverConnection | None = None
        self._digests, self._demand = Digests(), Demand(settings.device)
        self._requested: list[Bundle] | None = None
        self._nodes: dict[str, _NodeState] = {}
        self._released: set[str] = set()
        """Nodes that were released for being idle, so that the autoscaler may remove them."""
        self._problems: dict[str, str] = {}
        """Why a node is not used, by its id. The empty id holds why the whole cluster is not."""
        self._last_had_workers = time.monotonic()
        self.waiting_conversions = 0

    async def start(self) -> None:
        """Returns at once: the cluster may come later, and `unready_reason` says what is missing until then."""
        self._start_task(self._stay_connected())
        self._start_task(self._tick_forever())

    async def stop(self) -> None:
        for state in self._nodes.values():
            state.node.close()
        await super().stop()
        if self._connection:
            await self._connection.stop()

    def unready_reason(self) -> str | None:
        if not (self._connection and self._connection.is_answering):
            return f"Ray's head is not answering. {self._problems.get('', 'Retry shortly.')}"
        if self.scheduler.workers:
            return None
        if self._problems:
            return f"No node of the Ray cluster can be used. {next(iter(self._problems.values()))}"
        if self._nodes:
            return super().unready_reason()
        kind = "a GPU" if self._settings.device == "cuda" else "CPUs"
        return f"The Ray cluster has no node with {kind}. Add one with `ray start --address`."

    def refusal(self) -> GraphferryError | None:
        """The error for waiting work, once there has been no worker for too long."""
        if self.scheduler.workers or time.monotonic() - self._last_had_workers < _GRACE_SECONDS:
            return None
        return GraphferryError(Code.DEVICE_UNAVAILABLE, self.unready_reason() or "")

    def nodes(self) -> list[NodeHandle]:
        return [state.node for state in self._nodes.values() if state.actors and not state.node.agent.closed.is_set()]

    def forget(self, remains: Path, then: Callable[[], None]) -> None:
        self._start_task(self._clear_caches(remains, then))

    async def _clear_caches(self, remains: Path, then: Callable[[], None]) -> None:
        with suppress(OSError):
            digests = [(await self._digests.of(path))[0] for path in list(remains.rglob("*")) if path.is_file()]
            for state in self._nodes.values():
                state.node.agent.tell("forget", digests)
        then()

    def _tick(self) -> None:
        super()._tick()
        if self.scheduler.workers:
            self._last_had_workers = time.monotonic()
        elif self.scheduler.backlog and (refusal := self.refusal()):
            self.scheduler.fail_waiting(refusal)

    async def _stay_connected(self) -> None:
        while True:
            if reason := await probe(self._address):
                self._report_problem("", reason)
                if self._connection:  # the head has gone, and no worker will come soon
                    self._last_had_workers = -math.inf
                await asyncio.sleep(POLL_SECONDS)
                continue
            self._connection = connection = DriverConnection(self._address, self._sync_nodes)
            self._requested = None
            self._report_problem("", await connection.lost())
            self._sync_nodes([])
            await connection.stop()
            await asyncio.sleep(_REFUSED_SECONDS if connection.driver.refusal else 0.1)

    def _sync_nodes(self, infos: list[NodeInfo]) -> None:
        """Starts and stops using nodes to match Ray's latest list, and updates the demand on the autoscaler."""
        assert self._connection
        requests = {info.id: resource_requests(info, self._settings) for info in infos}
        usable = {info.id: info for info in infos if requests[info.id]}
        if infos:
            self._problems = {key: text for key, text in self._problems.items() if key in usable}
        for gone in self._nodes.keys() - usable.keys():
            self._nodes[gone].node.close()
        self._release_or_reclaim(usable)
        for info in usable.values():
            if info.id not in self._nodes and info.id not in self._released:
                self._nodes[info.id] = state = _NodeState(NodeHandle(info, self._connection, self._digests))
                self._start_task(self._use_node(state))
        held = [request.resources for key in usable.keys() & self._nodes for request in requests[key]]
        waiting = self.scheduler.backlog + self.waiting_conversions
        if (bundles := self._demand.bundles(waiting, sorted(held, key=str))) != self._requested:
            self._requested = bundles
            self._connection.driver.tell("demand", bundles)

    def _release_or_reclaim(self, usable: dict[str, NodeInfo]) -> None:
        working = [state for key, state in self._nodes.items() if state.actors and key not in self._released]
        self._released &= usable.keys()
        if self._demand.backlog or not working:
            self._released.clear()
        elif len(working) > 1:
            state = min(working, key=lambda state: state.node.used)
            if state.is_idle_since(time.monotonic() - self._settings.ray_idle):
                log.info("Releasing the idle node %s until there is a backlog.", state.node.info.name)
                self._released.add(state.node.info.id)
                state.node.close()

    async def _use_node(self, state: _NodeState) -> None:
        """Uses the node until it is lost. If Ray still lists it then, the next poll starts it afresh."""
        node, info = state.node, state.node.info
        try:
            await node.start(self._settings)
        except (GraphferryError, LostError) as error:
            node.close()
            if node.agent.refusal or isinstance(error, GraphferryError):
                self._report_problem(info.id, f"The node {info.name} is not used. {error}")
                await asyncio.sleep(MAX_RETRY_SECONDS)
        else:
            for request in resource_requests(info, self._settings):
                self._start_task(self._supervise_actor(state, request))
            await node.agent.closed.wait()
            node.close()
            if info.id not in self._released:
                log.warning("The node %s has gone. What it was running is tried again elsewhere.", info.name)
        finally:
            del self._nodes[info.id]
            for gpu in [gpu for gpu in self.unused_gpus if gpu.startswith(f"{info.name}/")]:
                del self.unused_gpus[gpu]

    async def _supervise_actor(self, state: _NodeState, request: ResourceRequest) -> None:
        """Keeps an actor and its workers running on one part of the node's resources."""
        node = state.node
        while not node.agent.closed.is_set():
            try:
                await self._run_actor(state, request)
            except LostError:
                pass
            except GraphferryError as error:
                self._report_problem(node.info.id, f"A worker on {node.info.name} cannot start. {error}")
                await asyncio.sleep(MAX_RETRY_SECONDS)
            await asyncio.sleep(POLL_SECONDS)

    async def _run_actor(self, state: _NodeState, request: ResourceRequest) -> None:
        node = state.node
        actor = ActorHandle(node, request.resources, self._settings, self.scheduler.on_result, self.device_checks)
        try:
            spec = WorkerSpec("cpu", request.threads, host=node.info.name, host_memory=node.memory)
            gpu = await actor.peer.call("gpu")
            on_gpu, on_cpu = [replace(spec, device=f"cuda:{gpu}")] * request.workers, [spec] * request.workers
            workers = await self._first_workers(actor.create, (lambda: on_gpu) if gpu else None, on_cpu)
            self._problems.pop(node.info.id, None)
            state.actors[actor], node.used = workers[0].spec, time.monotonic()
            # Each worker must be reaped, even if supervising another fails.
            await asyncio.gather(*(self._supervise(actor.create, worker) for worker in workers), return_exceptions=True)
        finally:
            state.actors.pop(actor, None)
            actor.peer.close()

    def _create_on_demand(self, runtime: str, taken: Counter[str]) -> WorkerHandle | None:
        """Starts it in an existing actor, since those hold the GPUs. The least crowded node and device come first."""

        def crowding(entry: tuple[ActorHandle, WorkerSpec]) -> tuple[int, int, int]:
            actor, spec = entry
            on_node = sum(count for device_id, count in taken.items() if device_id.startswith(f"{spec.host}/"))
            # On one device the fullest actor wins, so that workers share its forkserver.
            return on_node, taken[spec.device_id], -len(actor.workers)

        actors = [each for state in self._nodes.values() for each in state.actors.items()]
        if not (actors := [(actor, spec) for actor, spec in actors if not actor.peer.closed.is_set()]):
            return None
        actor, spec = min(actors, key=crowding)
        device = spec.device if BACKENDS[runtime].supports_gpu else "cpu"
        return actor.create(replace(spec, runtime=runtime, device=device))

    def _report_problem(self, subject: str, text: str) -> None:
        if self._problems.get(subject) != text:
            log.warning("%s", text if subject else f"No connection to Ray at {self._address}. {text}")
        self._problems[subject] = text
