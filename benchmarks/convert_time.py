"""Times MiniLM's conversion over HTTP, and a repeated upload, beside TS2EPConverter plus PyTorch's exporter.

    python -m benchmarks.convert_time

Both sides are warm, and take turns. Our time includes the upload, verification and storing; the peer's has none.
"""

from __future__ import annotations

import logging
import statistics
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from benchmarks.peers import ts2ep_exporter
from benchmarks.pretrained import MINILM
from tests.support.service import serving, succeeded

ROUNDS = 3


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    file, example = MINILM.traced(MINILM.load()), MINILM.inputs(1, 16)
    times: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, work: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        result = work()
        times[name].append(time.perf_counter() - started)
        return result

    with serving() as service:
        for _ in range(1 + ROUNDS):
            timed("TS2EPConverter and export", lambda: ts2ep_exporter(file, example))
            timed("graphferry", lambda: succeeded(service.convert(file)))
            model = timed("graphferry, repeated upload", lambda: succeeded(service.convert(file)))
            service.client.delete(f"/models/{model['id']}")
    peer, ours, repeated = medians = [statistics.median(seconds[1:]) for seconds in times.values()]
    for name, median in zip(times, medians, strict=True):
        print(f"| {name} | {median:.2f} s | {median / peer:.3f} |")
    sys.exit(0 if ours <= peer and repeated < ours / 10 else "A target was missed.")


if __name__ == "__main__":
    main()
