"""Load from wrk, and the figures that the times of its replies give."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from engine.tensors.dtypes import Array
from tests.support.protocols import Request

CONNECTIONS = 16
_FEWEST_REPLIES = 3


def reply_times(request: Request, connections: int, seconds: int) -> Array:
    """Each connection sends its next request as soon as it has a reply. Any failure is an error."""
    headers = [f"-H{name}: {value}" for name, value in request.headers.items()]
    script = Path(__file__).with_name("load.lua")
    with tempfile.NamedTemporaryFile() as body:
        Path(body.name).write_bytes(request.body)
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", *headers, f"-s{script}"]
        output = subprocess.check_output([*command, request.url, "--", body.name], text=True)
    *report, failures, times = output.splitlines()
    if int(failures):
        raise RuntimeError("\n".join(report))
    if len(times.split()) < _FEWEST_REPLIES:
        return reply_times(request, connections, 2 * seconds)
    return np.array(times.split(), float)


def rate(times: Array) -> float:
    """Replies a second, as the slope of their count. A plain count would miss a whole batch that is under way."""
    numbers = np.arange(len(times))
    return float(1 / np.polyfit(numbers, times - times[0], 1)[0])


def median_milliseconds(times: Array) -> float:
    """Of one connection's requests."""
    return float(np.median(np.diff(times)) * 1e3)
