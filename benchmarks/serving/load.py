"""Load from wrk, and the figures that the times of its replies give."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from engine.tensors.dtypes import Array
from tests.support.protocols import Request

CONNECTIONS = 16


def fewest_replies(connections: int) -> int:
    """With fewer, a measurement is repeated for twice as long. The replies of one batch alone would give no slope."""
    return 2 * min(connections, CONNECTIONS) + 1


def _message(request: Request) -> bytes:
    url = urlsplit(request.url)
    headers = {"Host": url.netloc, **request.headers, "Content-Length": len(request.body)}
    lines = [f"POST {url.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode() + request.body


def reply_times(requests: Request | Sequence[Request], connections: int, seconds: int) -> Array:
    """Each connection sends the next of the requests as soon as it has a reply. Any failure is an error."""
    requests = [requests] if isinstance(requests, Request) else requests
    script = Path(__file__).with_name("load.lua")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(number)) for number in range(len(requests))]
        for file, request in zip(files, requests, strict=True):
            file.write_bytes(_message(request))
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", f"-s{script}"]
        output = subprocess.check_output([*command, requests[0].url, "--", *files], text=True)
    *report, failures, times = output.splitlines()
    if int(failures):
        raise RuntimeError("\n".join(report))
    if len(times.split()) < fewest_replies(connections):
        return reply_times(requests, connections, 2 * seconds)
    return np.array(times.split(), float)


def rate(times: Array) -> float:
    """Replies a second, as the slope of their count. A plain count would miss a whole batch that is under way."""
    numbers = np.arange(len(times))
    return float(1 / np.polyfit(numbers, times - times[0], 1)[0])


def median_milliseconds(times: Array) -> float:
    """Of one connection's requests."""
    return float(np.median(np.diff(times)) * 1e3)
