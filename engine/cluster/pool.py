"""The pool whose workers are on a Ray cluster. It follows the nodes that come and go, and the head."""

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

from engine.cluster.autoscaling import Bundle, Demand
from engine.cluster.digests import Digests
from engine.cluster.discovery import CENSUS_SECONDS, Claim, Member, claims
from engine.cluster.node import Node
from engine.cluster.transport.connection import Connection, knock
from engine.cluster.transport.rpc import LostError
from engine.cluster.worker import Post
from engine.devices import WorkerSpec
from engine.errors import Code, GraphferryError
from engine.pool.pool import LONGEST_PAUSE, Kept, Pool
from engine.settings import RAY_AUTO, EngineSettings

log = logging.getLogger("graphferry")
_REFUSED_PAUSE = 5
_GRACE_SECONDS = 30
"""For this long after the last worker went, requests wait for another. After that they are refused."""


@dataclass(eq=False)
class _Site:
    """A node in use, with each of its actors whose workers are up."""

    node: Node
    posts: dict[Post, WorkerSpec] = field(default_factory=dict)

    def is_idle_since(self, moment: float) -> bool:
        is_busy = any(worker.is_busy for post in self.posts for worker in post.workers.values())
        return self.node.used < moment and not is_busy and not self.node.conversions


class ClusterPool(Pool):
    def __init__(self, config: EngineSettings) -> None:
        if not find_spec("ray"):
            detail = "--ray needs Ray, which is not installed. In graphferry's checkout, run: pip install '.[ray]'"
            raise GraphferryError(Code.DEVICE_UNAVAILABLE, detail)
        if ":" in config.device:
            detail = "With --ray, Ray assigns the GPUs. Use --device cuda, and CUDA_VISIBLE_DEVICES on each node."
            raise GraphferryError(Code.DEVICE_UNAVAILABLE, detail)
        super().__init__(config)
        self._address = config.ray or RAY_AUTO
        self._connection: Connection | None = None
        self._digests, self._demand = Digests(), Demand(config.device)
        self._asked: list[Bundle] | None = None
        self._sites: dict[str, _Site] = {}
        self._resting: set[str] = set()
        """Nodes that were let go for being idle, so that the autoscaler may remove them."""
        self._complaints: dict[str, str] = {}
        """Why a node is not used, by its id. Under no id, why the cluster is not."""
        self._last_staffed = time.monotonic()
        self.waiting_conversions = 0

    async def start(self) -> None:
        """Returns at once: the cluster may come later, and `unready_reason` says what is missing until then."""
        self._begin(self._stay_connected())
        self._begin(self._keep_time())

    async def stop(self) -> None:
        for site in self._sites.values():
            site.node.close()
        await super().stop()
        if self._connection:
            await self._connection.stop()

    def unready_reason(self) -> str | None:
        if not (self._connection and self._connection.is_answering):
            return f"Ray's head is not answering. {self._complaints.get('', 'Retry shortly.')}"
        if self.scheduler.workers:
            return None
        if self._complaints:
            return f"No node of the Ray cluster can be used. {next(iter(self._complaints.values()))}"
        if self._sites:
            return super().unready_reason()
        kind = "a GPU" if self._config.device == "cuda" else "CPUs"
        return f"The Ray cluster has no node with {kind}. Add one with `ray start --address`."

    def refusal(self) -> GraphferryError | None:
        """For work that has nowhere to go, once waiting has become pointless."""
        if self.scheduler.workers or time.monotonic() - self._last_staffed < _GRACE_SECONDS:
            return None
        return GraphferryError(Code.DEVICE_UNAVAILABLE, self.unready_reason() or "")

    def nodes(self) -> list[Node]:
        return [site.node for site in self._sites.values() if site.posts and not site.node.steward.closed.is_set()]

    def forget(self, remains: Path, then: Callable[[], None]) -> None:
        self._begin(self._clear_caches(remains, then))

    async def _clear_caches(self, remains: Path, then: Callable[[], None]) -> None:
        with suppress(OSError):
            digests = [(await self._digests.of(path))[0] for path in list(remains.rglob("*")) if path.is_file()]
            for site in self._sites.values():
                site.node.steward.tell("forget", digests)
        then()

    def _tick(self) -> None:
        super()._tick()
        if self.scheduler.workers:
            self._last_staffed = time.monotonic()
        elif self.scheduler.backlog and (refusal := self.refusal()):
            self.scheduler.fail_waiting(refusal)

    async def _stay_connected(self) -> None:
        while True:
            if reason := await knock(self._address):
                self._complain("", reason)
                if self._connection:  # the head has gone, and no worker will come soon
                    self._last_staffed = -math.inf
                await asyncio.sleep(CENSUS_SECONDS)
                continue
            self._connection = connection = Connection(self._address, self._follow)
            self._asked = None
            self._complain("", await connection.lost())
            self._follow([])
            await connection.stop()
            await asyncio.sleep(_REFUSED_PAUSE if connection.link.refusal else 0.1)

    def _follow(self, members: list[Member]) -> None:
        """Brings the nodes in use, and the demand for more, into line with a census."""
        assert self._connection
        usable = {member.id: member for member in members if claims(member, self._config)}
        if members:
            self._complaints = {key: text for key, text in self._complaints.items() if key in usable}
        for gone in self._sites.keys() - usable.keys():
            self._sites[gone].node.close()
        self._rest_or_wake(usable)
        for member in usable.values():
            if member.id not in self._sites and member.id not in self._resting:
                self._sites[member.id] = site = _Site(Node(member, self._connection, self._digests))
                self._begin(self._use(site))
        held = [claim.resources for key in usable.keys() & self._sites for claim in claims(usable[key], self._config)]
        waiting = self.scheduler.backlog + self.waiting_conversions
        if (bundles := self._demand.bundles(waiting, sorted(held, key=str))) != self._asked:
            self._asked = bundles
            self._connection.link.tell("demand", bundles)

    def _rest_or_wake(self, usable: dict[str, Member]) -> None:
        working = [site for key, site in self._sites.items() if site.posts and key not in self._resting]
        self._resting &= usable.keys()
        if self._demand.backlog or not working:
            self._resting.clear()
        elif len(working) > 1:
            site = min(working, key=lambda site: site.node.used)
            if site.is_idle_since(time.monotonic() - self._config.ray_idle):
                log.info("Letting the idle node %s go until there is a backlog.", site.node.member.name)
                self._resting.add(site.node.member.id)
                site.node.close()

    async def _use(self, site: _Site) -> None:
        """Until the node goes. If Ray still lists it then, the next census starts it afresh."""
        node, member = site.node, site.node.member
        try:
            await node.begin(self._config)
        except (GraphferryError, LostError) as error:
            node.close()
            if node.steward.refusal or isinstance(error, GraphferryError):
                self._complain(member.id, f"The node {member.name} is not used. {error}")
                await asyncio.sleep(LONGEST_PAUSE)
        else:
            for claim in claims(member, self._config):
                self._begin(self._staff(site, claim))
            await node.steward.closed.wait()
            node.close()
            if member.id not in self._resting:
                log.warning("The node %s has gone. What it was running is tried again elsewhere.", member.name)
        finally:
            del self._sites[member.id]

    async def _staff(self, site: _Site, claim: Claim) -> None:
        """Keeps an actor and its workers on one share of the node."""
        node = site.node
        while not node.steward.closed.is_set():
            try:
                await self._serve(site, claim)
            except LostError:
                pass
            except GraphferryError as error:
                self._complain(node.member.id, f"A worker on {node.member.name} cannot start. {error}")
                await asyncio.sleep(LONGEST_PAUSE)
            await asyncio.sleep(CENSUS_SECONDS)

    async def _serve(self, site: _Site, claim: Claim) -> None:
        node = site.node
        post = Post(node, claim.resources, self._config, self.scheduler.finished)
        try:
            share = WorkerSpec("cpu", claim.threads, host=node.member.name, host_memory=node.memory)
            gpu = await post.peer.call("gpu")
            on_gpu = [replace(share, device=f"cuda:{gpu}")] * claim.workers
            workers = await self._first_workers(post.hire, (lambda: on_gpu) if gpu else None, [share] * claim.workers)
            self._complaints.pop(node.member.id, None)
            site.posts[post], node.used = workers[0].share, time.monotonic()
            # Each must be buried, whatever becomes of the others.
            await asyncio.gather(*(self._keep(post.hire, worker) for worker in workers), return_exceptions=True)
        finally:
            site.posts.pop(post, None)
            post.peer.close()

    def _hire_for_pytorch(self, taken: Counter[str]) -> Kept | None:
        """Beside the ONNX Runtime worker of a share, since that actor holds the GPU."""

        def crowding(entry: tuple[Post, WorkerSpec]) -> tuple[int, int, int]:
            post, share = entry
            on_node = sum(count for place, count in taken.items() if place.startswith(f"{share.host}/"))
            return on_node, taken[share.place], -len(post.workers)  # on one device, they share one actor's forkserver

        posts = [each for site in self._sites.values() for each in site.posts.items()]
        if not (posts := [(post, share) for post, share in posts if not post.peer.closed.is_set()]):
            return None
        post, share = min(posts, key=crowding)
        return post.hire(replace(share, runtime="torch"))

    def _complain(self, subject: str, text: str) -> None:
        if self._complaints.get(subject) != text:
            log.warning("%s", text if subject else f"No connection to Ray at {self._address}. {text}")
        self._complaints[subject] = text
