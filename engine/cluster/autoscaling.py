"""What the server asks of Ray's autoscaler."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

_SAMPLES = 3
"""A backlog counts once it has lasted this many looks. A node takes far longer to come than a burst to pass."""
_WAITING_FOR_A_SHARE = 4

Bundle = dict[str, int]


class Demand:
    def __init__(self, device: str) -> None:
        self._backlogs: deque[int] = deque([0], maxlen=_SAMPLES)
        self._like: Bundle = {"GPU": 1} if device.startswith("cuda") else {"CPU": 1}

    @property
    def backlog(self) -> int:
        return min(self._backlogs)

    def bundles(self, waiting: int, held: Sequence[Bundle]) -> list[Bundle]:
        """All that should fit in the cluster: the shares that are `held`, and up to as many again.

        With no backlog it asks for nothing, since shares in use hold their nodes anyway. It never lets the cluster
        stay empty, because a server that is not ready gets no requests to make a backlog of.
        """
        self._backlogs.append(waiting)
        self._like = max(held, key=lambda bundle: bundle.get("GPU", 0), default=self._like)
        if not held:
            return [self._like]
        more = min(math.ceil(self.backlog / _WAITING_FOR_A_SHARE), len(held))
        return [*held, *[self._like] * more] if more else []
