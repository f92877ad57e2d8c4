"""The server's handle on the Ray driver process, and through it on the cluster."""

from __future__ import annotations

import asyncio
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from engine.cluster.discovery import POLL_SECONDS, NodeInfo
from engine.cluster.transport.rpc import LostError, Peer
from engine.cluster.transport.stream import socket_pair
from engine.process.spawn import forward_to_log, spawn
from engine.settings import RAY_AUTO

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds this machine's address by opening a socket towards a public name server. A driver needs
    # none: it takes its node's.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_INLINE = {"RAY_max_direct_call_object_size": str(8 << 20)}
"""Makes a batch travel inside its Ray call. By default, one past 100 KB would go through two object stores."""
_UNREADY_SECONDS = 5
"""After this much silence from the head, the server is not ready. Workers go on, since their calls bypass it."""
_LOST_SECONDS = 15
"""After this much, the driver is replaced, since a head that has lost its state never takes the old one back."""
_JOIN_SECONDS = 90
_STOP_SECONDS = 2


async def probe(address: str) -> str | None:
    """Why the head's port cannot be reached, or None. Ray itself would keep trying silently for minutes."""
    if address == RAY_AUTO:
        return None
    host, _, port = address.rpartition(":")
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host.strip("[]"), int(port)), _UNREADY_SECONDS)
    except OSError as error:
        return f"Its port cannot be reached ({error.strerror or 'no answer'}). Start the head, or correct --ray."
    writer.close()
    return None


class DriverConnection:
    def __init__(self, address: str, on_nodes: Callable[[list[NodeInfo]], None]) -> None:
        self._on_nodes = on_nodes
        (control, self._descriptors, output), theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        self._descriptors.setblocking(False)
        os.environ.update(QUIET | _INLINE)  # Ray reads them as it is imported
        self._process = spawn("engine.cluster.driver", list(theirs), address)
        with output:
            forward_to_log(output.makefile("rb"), "Ray")
        self.driver = Peer(control, {"nodes": self._receive_nodes})
        self._last_heard = -math.inf
        """When the head last answered."""

    def open(self, node: str, resources: dict[str, int]) -> socket.socket:
        """A stream to a new actor, which lives until the stream is closed."""
        ours, theirs = socket_pair()
        with theirs, suppress(OSError):  # if the driver has gone, the stream ends at once
            socket.send_fds(self._descriptors, [b"."], [theirs.fileno()])
            self.driver.tell("open", node, resources)
        return ours

    @property
    def is_answering(self) -> bool:
        return self._silence() < _UNREADY_SECONDS and not self.driver.closed.is_set()

    async def lost(self) -> str:
        """Waits until the driver has exited or should be replaced, and says why."""
        started = time.monotonic()
        while not self.driver.closed.is_set():
            has_had_time = self._last_heard > started or time.monotonic() - started > _JOIN_SECONDS
            if has_had_time and self._silence() > _LOST_SECONDS:
                break
            with suppress(TimeoutError):
                await asyncio.wait_for(self.driver.closed.wait(), POLL_SECONDS)
        return self.driver.refusal or "The server keeps trying to reach it."

    def _silence(self) -> float:
        return time.monotonic() - self._last_heard

    async def stop(self) -> None:
        """Withdraws the demand, which Ray would otherwise keep. Ray ends the actors."""
        try:
            if self.is_answering:
                with suppress(LostError, TimeoutError):
                    await asyncio.wait_for(self.driver.call("demand", []), _STOP_SECONDS)
        finally:
            self.driver.close()
            self._descriptors.close()
            self._process.kill()
            await asyncio.to_thread(self._process.wait)

    async def _receive_nodes(self, infos: list[Any]) -> None:
        self._last_heard = time.monotonic()
        self._on_nodes([NodeInfo(*fields) for fields in infos])
