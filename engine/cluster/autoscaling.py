"""What the server asks of Ray's autoscaler."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

_SAMPLES = 3
"""A backlog counts once it has lasted this many polls, since a node takes far longer to start than a burst to pass."""
_WAITING_PER_BUNDLE = 4

Bundle = dict[str, int]


class Demand:
    def __init__(self, device: str) -> None:
        self._backlogs: deque[int] = deque([0], maxlen=_SAMPLES)
        self._bundle: Bundle = {"GPU": 1} if device.startswith("cuda") else {"CPU": 1}

    @property
    def backlog(self) -> int:
        return min(self._backlogs)

    def bundles(self, waiting: int, held: Sequence[Bundle]) -> list[Bundle]:
        """The resources that the cluster should have: the bundles that are `held`, and up to as many again.

        With no backlog it asks for nothing, since bundles in use keep their nodes anyway. It never lets the cluster
        stay empty, because a server that is not ready gets no requests, and so never has a backlog.
        """
        self._backlogs.append(waiting)
        self._bundle = max(held, key=lambda bundle: bundle.get("GPU", 0), default=self._bundle)
        if not held:
            return [self._bundle]
        more = min(math.ceil(self.backlog / _WAITING_PER_BUNDLE), len(held))
        return [*held, *[self._bundle] * more] if more else []
