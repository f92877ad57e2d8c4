"""The server's handle on a link process, and through it on the cluster."""

from __future__ import annotations

import asyncio
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from engine.cluster.discovery import CENSUS_SECONDS, Member
from engine.cluster.transport.rpc import LostError, Peer
from engine.cluster.transport.stream import socket_pair
from engine.process.log_forwarder import relay
from engine.process.spawn import spawn
from engine.settings import RAY_AUTO

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds this machine's address by opening a socket towards a public name server. A driver needs
    # none: it takes its node's.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_INLINE = {"RAY_max_direct_call_object_size": str(8 << 20)}
"""A batch then travels inside its call. Past 100 KB, it would go through two object stores."""
_DOUBT_SECONDS = 5
"""After this much silence from the head, the server is not ready. Workers go on, since their calls bypass it."""
_LOST_SECONDS = 15
"""After this much, the link is replaced. A head that has lost its state would never take the old one back."""
_JOIN_SECONDS = 90
_FAREWELL_SECONDS = 2


async def knock(address: str) -> str | None:
    """Why the head's port cannot be reached, if it cannot. Ray itself would keep trying for minutes without a word."""
    if address == RAY_AUTO:
        return None
    host, _, port = address.rpartition(":")
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host.strip("[]"), int(port)), _DOUBT_SECONDS)
    except OSError as error:
        return f"Its port cannot be reached ({error.strerror or 'no answer'}). Start the head, or correct --ray."
    writer.close()
    return None


class Connection:
    def __init__(self, address: str, on_census: Callable[[list[Member]], None]) -> None:
        self._on_census = on_census
        (control, self._descriptors, output), theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        self._descriptors.setblocking(False)
        os.environ.update(QUIET | _INLINE)  # Ray reads them as it is imported
        self._process = spawn("engine.cluster.transport.driver", list(theirs), address)
        with output:
            relay(output.makefile("rb"), "Ray")
        self.link = Peer(control, {"census": self._census})
        self._heard = -math.inf
        """When the head last answered."""

    def open(self, node: str, resources: dict[str, int]) -> socket.socket:
        """A stream to a new actor, which lives until the stream is closed."""
        ours, theirs = socket_pair()
        with theirs, suppress(OSError):  # if the link has gone, the stream ends at once
            socket.send_fds(self._descriptors, [b"."], [theirs.fileno()])
            self.link.tell("open", node, resources)
        return ours

    @property
    def is_answering(self) -> bool:
        return self._silence() < _DOUBT_SECONDS and not self.link.closed.is_set()

    async def lost(self) -> str:
        """Waits until the link has ended or is best replaced, and says why."""
        started = time.monotonic()
        while not self.link.closed.is_set():
            if self._silence() > _LOST_SECONDS and (
                self._heard > started or time.monotonic() - started > _JOIN_SECONDS
            ):
                break
            with suppress(TimeoutError):
                await asyncio.wait_for(self.link.closed.wait(), CENSUS_SECONDS)
        return self.link.refusal or "The server keeps trying to reach it."

    def _silence(self) -> float:
        return time.monotonic() - self._heard

    async def stop(self) -> None:
        """Withdraws the demand, which Ray would otherwise keep. Ray ends the actors."""
        try:
            if self.is_answering:
                with suppress(LostError, TimeoutError):
                    await asyncio.wait_for(self.link.call("demand", []), _FAREWELL_SECONDS)
        finally:
            self.link.close()
            self._descriptors.close()
            self._process.kill()
            await asyncio.to_thread(self._process.wait)

    async def _census(self, members: list[Any]) -> None:
        self._heard = time.monotonic()
        self._on_census([Member(*fields) for fields in members])
