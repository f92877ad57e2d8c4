"""What a front notes of each request: its id, its timing headers, a count for the metrics, and a line in the log."""

from __future__ import annotations

import logging
import re
import secrets
import time
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from app.auth.access import PROBES

log = logging.getLogger("graphferry")
REQUEST_ID = re.compile(rb"[\w.:/+=@|-]{1,128}")
"""What is taken from a client. For anything else, one is made."""
BOUNDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)
CLIENT_LEFT = 499
"""nginx's status for a request that was never answered."""
UNROUTED = "none"
_CODE = re.compile(rb'"code":"(\w+)"')
_LONGEST_PATH = 256
_PROMPT_LINES = 10
"""In a second. The rest are written together, which costs a busy server less."""
_STAMP = b"x-content-type-options: nosniff\r\nx-request-id: %b\r\nserver-timing: "
_PLAIN_STAMP = _STAMP + b"total;dur=%.3f\r\n"
_RUN_STAMP = _STAMP + b"queue;dur=%.3f, run;dur=%.3f, total;dur=%.3f\r\n"


@dataclass(slots=True)
class RouteLabel:
    method: str
    route: str
    """A pattern such as `/models/{ref}`, so that there are few of them."""
    path: str
    """Without the query, where a client may have put its key."""


class FrontendStats(NamedTuple):
    """A front's part of the metrics."""

    latencies: list[tuple[str, str, int, list[float]]]
    """As in `Journal.latencies`."""
    connections: int = 0
    buffered: int = 0


def stamp(request_id: bytes, seconds: float, timing: tuple[float, float] | None) -> bytes:
    """The header lines of every reply. `timing` is an inference's seconds in the queue and in a worker."""
    if timing:
        return _RUN_STAMP % (request_id, timing[0] * 1e3, timing[1] * 1e3, seconds * 1e3)
    return _PLAIN_STAMP % (request_id, seconds * 1e3)


class AccessLog:
    def __init__(self, lines_a_second: int) -> None:
        self._prefix = secrets.token_hex(6).encode()
        self.new_id = map((self._prefix + b"%08x").__mod__, count()).__next__
        self.latencies: defaultdict[tuple[str, str, int], list[float]] = defaultdict(lambda: [0] * (len(BOUNDS) + 2))
        """By method, route and status: the count up to each bound and past the last, and then the sum of seconds."""
        self._unwritten: list[tuple[Any, ...]] = []
        self._allowance = lines_a_second
        self._lines_left = [lines_a_second, lines_a_second]
        """For successes and for failures, so that neither crowds the other out. Below 0, lines were left out."""

    def id_for(self, sent: bytes | None) -> bytes:
        return sent if sent and REQUEST_ID.fullmatch(sent) else self.new_id()

    def record(
        self,
        target: RouteLabel,
        status: int,
        seconds: float,
        request_id: bytes,
        client: tuple[str, int] | None,
        body: bytes,
    ) -> None:
        """`body` is the start of the reply."""
        counts = self.latencies[target.method, target.route, status]
        counts[bisect_left(BOUNDS, seconds)] += 1
        counts[-1] += seconds
        failed = status >= 400
        left = self._lines_left[failed] = self._lines_left[failed] - 1
        if left < 0:
            return
        self._unwritten.append((time.time(), target, status, seconds, request_id, client, body if failed else b""))
        if self._allowance - left <= _PROMPT_LINES:
            self.write_lines()

    def write_lines(self) -> None:
        """Called ten times a second."""
        unwritten, self._unwritten = self._unwritten, []
        for moment, target, status, seconds, request_id, client, body in unwritten:
            if request_id.startswith(self._prefix) and (PROBES.fullmatch(target.path) or target.route == "/metrics"):
                continue  # they are polled, and nobody will look for this one
            code = _CODE.search(body)
            fields = {
                "request_id": request_id.decode(),
                "method": target.method,
                "path": target.path[:_LONGEST_PATH],
                "status": status,
                "code": code and code[1].decode(),
                "duration_ms": round(seconds * 1e3, 3),
                "client": client and client[0],
            }
            line = log.makeRecord(log.name, logging.INFO, "", 0, "request", (), None, extra={"fields": fields})
            line.created = moment
            log.handle(line)

    def seconds_in_inference(self) -> float:
        return sum(counts[-1] for (_, route, _), counts in self.latencies.items() if route.endswith("/infer"))

    def next_second(self) -> None:
        succeeded, failed = (max(0, -left) for left in self._lines_left)
        if self._allowance and (succeeded or failed):
            fields = {"succeeded": succeeded, "failed": failed}
            log.info("requests past --log-requests were not logged", extra={"fields": fields})
        self._lines_left = [self._allowance, self._allowance]
