"""The Ray driver: the server's one process that joins Ray. It starts actors, and gives the server a socket to each.

It is a separate process because Ray blocks its driver while the head is away, and then ends it. The actors belong to
it, so Ray ends them when it exits.
"""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import sys
from contextlib import suppress
from typing import Any

import ray
import uvloop
from ray.autoscaler.sdk import request_resources
from ray.exceptions import AuthenticationError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from engine.cluster.discovery import POLL_SECONDS, NodeInfo
from engine.cluster.on_node.actor import release
from engine.cluster.transport.rpc import REFUSED, LostError, Peer
from engine.cluster.transport.stream import MAX_WAIT_SECONDS, MAX_WAITING_CALLS, Chunk, StreamEnd
from engine.errors import summarise
from engine.process import ipc, malloc
from engine.process.spawn import inherited_socket, init_child, wake_promptly
from graphferry._ray_actor import Actor

_MIN_CALLS, _MAX_CALLS = 2, MAX_WAITING_CALLS + 4
_CALL_TIMEOUT = 6 * MAX_WAIT_SECONDS
"""After this an actor counts as lost. Ray takes much longer to notice a machine without power or network."""


class _Tunnel:
    """Carries a socket's stream to and from an actor. Some calls are always open, for the actor to reply through."""

    def __init__(self, end: StreamEnd, actor: Any) -> None:
        self._end, self._actor = end, actor
        self._calls = 0
        self._has_room = asyncio.Event()
        self._group = asyncio.TaskGroup()

    async def carry(self) -> None:
        """Raises when either end closes."""
        async with self._group:
            for _ in range(_MIN_CALLS):
                self._call(None)
            while chunk := await self._end.take():
                self._call(chunk)
                while self._calls >= _MAX_CALLS:
                    self._has_room.clear()
                    await self._has_room.wait()
            raise LostError

    def _call(self, chunk: Chunk | None) -> None:
        self._calls += 1
        self._group.create_task(self._collect(self._actor.exchange.remote(chunk)))

    async def _collect(self, result: Any) -> None:
        async with asyncio.timeout(_CALL_TIMEOUT):
            if chunk := await result:
                self._end.deliver(chunk)
        self._calls -= 1
        self._has_room.set()
        if self._calls < _MIN_CALLS:
            self._call(None)


class _Driver:
    def __init__(self, control: socket.socket, descriptors: socket.socket) -> None:
        self._descriptors = descriptors
        self._actor_class: Any = ray.remote(Actor)
        self._server = Peer(control, {"open": self._open, "demand": self._demand})

    async def serve(self) -> None:
        polling = asyncio.create_task(self._poll_nodes())
        await asyncio.wait([polling, asyncio.create_task(self._server.closed.wait())], return_when="FIRST_COMPLETED")

    async def _poll_nodes(self) -> None:
        """Sends the server the list of nodes regularly. The server takes silence to mean that the head is lost."""
        while True:
            nodes = await asyncio.to_thread(ray.nodes)
            self._server.tell("nodes", [tuple(_node_info(node)) for node in nodes if node["Alive"]])
            await asyncio.sleep(POLL_SECONDS)

    async def _demand(self, bundles: list[dict[str, int]]) -> None:
        await asyncio.to_thread(request_resources, bundles=bundles)

    async def _open(self, node: str, resources: dict[str, int]) -> None:
        """Starts an actor and carries its stream until it ends. An actor that reserves nothing is the node's agent."""
        end = await StreamEnd.of(socket.socket(fileno=socket.recv_fds(self._descriptors, 1, 1)[1][0]))
        actor = self._actor_class.options(
            num_cpus=resources.get("CPU", 0),
            num_gpus=resources.get("GPU", 0),
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            max_concurrency=_MAX_CALLS,
            enable_task_events=False,
        ).remote()
        try:
            if refusal := await _refusal(actor, is_agent=not resources):
                end.writer.writelines(ipc.plain(REFUSED, payload=refusal.encode()))
            else:
                await _Tunnel(end, actor).carry()
        except* (RayError, TimeoutError, LostError):
            pass
        finally:
            end.writer.close()
            await asyncio.to_thread(ray.kill, actor)


async def _refusal(actor: Any, *, is_agent: bool) -> str | None:
    """Opens the actor, or says why it cannot be used. It waits while other users of the cluster hold the resources."""
    try:
        if (theirs := await actor.release.remote()) != release():
            return (
                f"It has graphferry {theirs}, and the server has {release()}. Install the same graphferry, PyTorch "
                "and ONNX packages on both."
            )
        await actor.open.remote(is_agent)
    except RayError as error:
        last_line = summarise(RuntimeError(str(error).strip().rpartition("\n")[2]))
        if "ModuleNotFoundError" in str(error) or "ImportError" in str(error):
            return f"It cannot import graphferry ({last_line}). Install graphferry {release()} in its Ray's Python."
        return f"Ray could not start an actor there: {last_line}."
    return None


def _node_info(node: dict[str, Any]) -> NodeInfo:
    cpus, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
    return NodeInfo(node["NodeID"], node["NodeManagerAddress"], cpus, gpus)


def _join(address: str) -> str | None:
    """Joins the cluster, or returns the reason why it cannot."""
    os.chdir("/")  # Ray puts this folder first on every actor's path, where a user's engine.py would shadow ours
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
    except AuthenticationError:
        return (
            "Ray refused the token. Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH, as on the head."
        )
    except Exception as error:
        if "No node info found" in str(error):
            return f"This machine is not one of its nodes. Run `ray start --address {address} --num-cpus 0` here."
        return f"Ray says: {summarise(error)}."
    return None


async def _serve(control: socket.socket, descriptors: socket.socket) -> None:
    await _Driver(control, descriptors).serve()
    os._exit(0)  # tidying up would wait for a head that may be gone


if __name__ == "__main__":
    init_child()
    wake_promptly()
    malloc.keep_freed_memory()
    for stream in (1, 2):  # Ray prints its own reports, which the server puts into its log's format
        os.dup2(int(sys.argv[3]), stream)
    server = inherited_socket(1)
    if reason := _join(sys.argv[4]):
        with suppress(OSError):
            ipc.send_all(server, ipc.plain(REFUSED, payload=reason.encode()))
        os._exit(0)
    uvloop.run(_serve(server, inherited_socket(2)))
