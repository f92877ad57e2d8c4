"""Each server at each of its settings, and what is measured of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.serving import servers
from benchmarks.serving.models import MIXED, SENTENCES, UNIFORM, Model
from benchmarks.serving.servers import CORES, Server
from tests.support.grpc_requests import GRPC
from tests.support.protocols import NATIVE, V2_BINARY, V2_JSON

OURS, TRITON, MLSERVER, FASTAPI, BARE = "graphferry", "Triton", "MLServer", "FastAPI", "bare"
BARE_OPENVINO = "bare OpenVINO, bfloat16"
UNBATCHED, BATCHED, PADDED, THREADED = "unbatched", "batched", "padded batches", "one worker"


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
    models: Collection[str] = tuple(UNIFORM)


_ALL, _V2 = (NATIVE, V2_JSON, V2_BINARY), (V2_JSON, V2_BINARY)
_EVERY = (*UNIFORM, *MIXED)
_triton = partial(servers.triton, workers=CORES)
ENTRANTS = (
    Entrant(OURS, "", servers.graphferry, [*_ALL, GRPC], [*_ALL, GRPC], _EVERY),
    Entrant(OURS, UNBATCHED, partial(servers.graphferry, batching=False), [V2_BINARY], [], SENTENCES),
    Entrant(TRITON, UNBATCHED, _triton, [*_V2, GRPC], [*_V2, GRPC], _EVERY),
    Entrant(TRITON, BATCHED, partial(_triton, batched=True), [V2_BINARY, GRPC], [], _EVERY),
    Entrant(TRITON, PADDED, partial(_triton, batched=True, ragged=True), [V2_BINARY], [], SENTENCES),
    Entrant(TRITON, THREADED, partial(servers.triton, workers=1), [], [V2_BINARY], _EVERY),
    Entrant(MLSERVER, BATCHED, partial(servers.mlserver, workers=CORES, batched=True), [V2_JSON], []),
    Entrant(MLSERVER, UNBATCHED, partial(servers.mlserver, workers=CORES), [V2_JSON], []),
    Entrant(MLSERVER, THREADED, partial(servers.mlserver, workers=1), [V2_JSON], [V2_JSON]),
    Entrant(FASTAPI, "", servers.fastapi, [NATIVE], [NATIVE]),
)
