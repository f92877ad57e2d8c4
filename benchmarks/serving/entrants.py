"""Each server at each of its settings, and what is measured of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.serving import servers
from benchmarks.serving.models import Model
from benchmarks.serving.servers import CORES, Server
from tests.support.protocols import NATIVE, V2_BINARY, V2_JSON

OURS, TRITON, MLSERVER, FASTAPI, BARE = "graphferry", "Triton", "MLServer", "FastAPI", "bare"
UNBATCHED, BATCHED, THREADED = "unbatched", "batched", "one worker"


@dataclass(frozen=True)
class Entrant:
    """A setting is measured only where it could be the server's best: batches under load, threads when alone."""

    server: str
    setting: str
    start: Callable[[Sequence[Model], Path], AbstractContextManager[Server]]
    loaded: Sequence[str]
    """The forms of request to send over many connections."""
    alone: Sequence[str]
    """And over one."""


_ALL, _V2 = (NATIVE, V2_JSON, V2_BINARY), (V2_JSON, V2_BINARY)
ENTRANTS = (
    Entrant(OURS, "", servers.graphferry, _ALL, _ALL),
    Entrant(TRITON, UNBATCHED, partial(servers.triton, workers=CORES), _V2, _V2),
    Entrant(TRITON, BATCHED, partial(servers.triton, workers=CORES, batched=True), [V2_BINARY], []),
    Entrant(TRITON, THREADED, partial(servers.triton, workers=1), [], [V2_BINARY]),
    Entrant(MLSERVER, BATCHED, partial(servers.mlserver, workers=CORES, batched=True), [V2_JSON], []),
    Entrant(MLSERVER, UNBATCHED, partial(servers.mlserver, workers=CORES), [V2_JSON], []),
    Entrant(MLSERVER, THREADED, partial(servers.mlserver, workers=1), [V2_JSON], [V2_JSON]),
    Entrant(FASTAPI, "", servers.fastapi, [NATIVE], [NATIVE]),
)
