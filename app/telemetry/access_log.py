"""A frontend's log. Each request gets an id, a count in the latency histogram, and a line."""

from __future__ import annotations

import logging
import os
import queue
import re
import secrets
import threading
import time
from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from app.auth.access import PROBES
from engine.logs import start_logging

log = logging.getLogger("graphferry")
_VALID_ID = re.compile(rb"[\w.:/+=@|-]{1,128}")
LATENCY_BOUNDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)
CLIENT_LEFT = 499
"""nginx's status for a request that was never answered."""
_ERROR_CODE = re.compile(rb'"code":"(\w+)"')
_POLLED = re.compile(rf"{PROBES.pattern}|/metrics|/inference\.GRPCInferenceService/Server(Live|Ready)")
_MAX_LOGGED_PATH = 256
_UNBUFFERED_LINES = 10
"""This many lines a second are written at once. The rest are buffered, which costs a busy server less."""
_MAX_QUEUED_LINES = 4096
_FLUSH_SECONDS = 1.0


@dataclass(slots=True)
class RouteLabel:
    method: str
    route: str
    """A pattern such as `/models/{ref}`, which keeps the number of metric series small."""
    path: str
    """Without the query, where a client may have put its key."""


@dataclass(slots=True)
class RequestContext:
    label: RouteLabel
    request_id: bytes
    client: tuple[str, int] | None
    began: float
    timing: tuple[float, float] | None = None
    """The seconds in the queue and in a worker, if a model ran."""


class FrontendStats(NamedTuple):
    """One frontend's part of the metrics."""

    latencies: list[tuple[str, str, int, list[float]]]
    """The keys and values of `AccessLog.latencies`."""
    connections: int = 0
    buffered: int = 0


class AccessLog:
    def __init__(self, lines_per_second: int) -> None:
        self._prefix = secrets.token_hex(6).encode()
        self._new_id = map((self._prefix + b"%08x").__mod__, count()).__next__
        self.latencies: defaultdict[tuple[str, str, int], list[float]] = defaultdict(
            lambda: [0] * (len(LATENCY_BOUNDS) + 2)
        )
        """By method, route and status: the count in each bucket, the count past the last, and the sum of seconds."""
        self._unwritten: list[tuple[Any, ...]] = []
        self._lines_per_second = lines_per_second
        self._lines_left = [lines_per_second, lines_per_second]
        """For successes and for failures, so that neither crowds the other out. Negative once lines are dropped."""

    def begin(self, label: RouteLabel, sent_id: bytes | None, client: tuple[str, int] | None) -> RequestContext:
        """The request keeps the id that its client sent, if that is valid."""
        request_id = sent_id if sent_id and _VALID_ID.fullmatch(sent_id) else self._new_id()
        return RequestContext(label, request_id, client, time.monotonic())

    def record(self, context: RequestContext, status: int, body: bytes) -> None:
        """`body` is the start of the response, from which an error's code is logged."""
        label, seconds = context.label, time.monotonic() - context.began
        counts = self.latencies[label.method, label.route, status]
        counts[bisect_left(LATENCY_BOUNDS, seconds)] += 1
        counts[-1] += seconds
        failed = status >= 400
        left = self._lines_left[failed] = self._lines_left[failed] - 1
        if left < 0:
            return
        self._unwritten.append((time.time(), context, status, seconds, body if failed else b""))
        if self._lines_per_second - left <= _UNBUFFERED_LINES:
            self.flush()

    def flush(self) -> None:
        """Called ten times a second."""
        unwritten, self._unwritten = self._unwritten, []
        for moment, context, status, seconds, body in unwritten:
            label, request_id, client = context.label, context.request_id, context.client
            if request_id.startswith(self._prefix) and _POLLED.fullmatch(label.path):
                continue  # polled routes are logged only if the client sent an id to look for
            code = _ERROR_CODE.search(body)
            fields = {
                "request_id": request_id.decode(),
                "method": label.method,
                "path": label.path[:_MAX_LOGGED_PATH],
                "status": status,
                "code": code and code[1].decode(),
                "duration_ms": round(seconds * 1e3, 3),
                "client": client and client[0],
            }
            line = log.makeRecord(log.name, logging.INFO, "", 0, "request", (), None, extra={"fields": fields})
            line.created = moment
            log.handle(line)

    def seconds_in_inference(self) -> float:
        endings = "/infer", "/embeddings", "Infer"
        return sum(counts[-1] for (_, route, _), counts in self.latencies.items() if route.endswith(endings))

    def next_second(self) -> None:
        succeeded, failed = (max(0, -left) for left in self._lines_left)
        if self._lines_per_second and (succeeded or failed):
            fields = {"succeeded": succeeded, "failed": failed}
            log.info("requests past --log-requests were not logged", extra={"fields": fields})
        self._lines_left = [self._lines_per_second, self._lines_per_second]


class _ThreadedHandler(logging.Handler):
    """Writes the log from a thread, so that a stalled reader loses lines instead of stopping the server."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes] = queue.Queue(_MAX_QUEUED_LINES)
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(f"{self.format(record)}\n".encode(errors="replace"))

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _write(self) -> None:
        while line := self._lines.get():
            with suppress(OSError):
                while line:
                    line = line[os.write(2, line) :]
            self._lines.task_done()


def start_frontend_logging() -> None:
    start_logging(_ThreadedHandler())
    # These warn of every malformed request. The access log reports those already, within --log-requests.
    for name in ("uvicorn.error", "python_multipart"):
        logging.getLogger(name).setLevel(logging.ERROR)
