"""Runs a ragged batch: requests of different shapes, with no padding.

The graph is cut into stages (engine/optimise/ragged/). A joined stage runs once, on the rows of all requests, and every
other stage runs once for each request. The stages map the same weights file as the whole graph does.
"""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from itertools import accumulate
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np

from engine.backends.base import ModelSession
from engine.backends.onnxruntime.optimised_cache import RAGGED_STAGES, load_from_cache
from engine.backends.onnxruntime.session import Session
from engine.errors import GraphferryError
from engine.sandbox.limits import current_settings
from engine.sandbox.threads import has_room
from engine.tensors.frames import to_buffers, unpack
from engine.tensors.ports import Datum

log = logging.getLogger("graphferry")
Values = dict[str, Any]
"""One request's tensors, by name."""
_MAX_ROWS = 384
"""A joined stage takes this many rows at a time. More gain nothing, and their tensors leave the CPU's caches."""
_RUNS_DIVISOR = 4
"""The stages must leave a quarter of the worker's memory limit for runs."""


class Stage(NamedTuple):
    graph: bytes
    inputs: list[str]
    joined_rank: int
    """For a joined stage, the rank that all of a request's inputs to it must have. For any other stage, 0."""
    last_uses: list[str]
    """The values that nothing needs after this stage."""


def stages_to_bytes(stages: Sequence[Stage]) -> bytes:
    graphs = {str(number): np.frombuffer(stage.graph, np.uint8) for number, stage in enumerate(stages)}
    return b"".join(to_buffers(graphs, [stage[1:] for stage in stages]))


def stages_from_bytes(content: bytes) -> list[Stage]:
    graphs, fields = unpack(content)
    return [Stage(np.asarray(graph).tobytes(), *rest) for graph, rest in zip(graphs.values(), fields, strict=True)]


class StagedGraph:
    """`folder` is a descriptor of the optimised cache.

    Each stage's session has one thread, since each would otherwise start a pool. `threads` call them side by side.
    """

    def __init__(self, stages: Sequence[Stage], folder: int, threads: int = 1) -> None:
        def configure(options: Any) -> None:
            options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # both keep memory for past shapes
            load_from_cache(options, folder)

        self._stages = [(each, Session(each.graph, "cpu", 1, optimise=False, configure=configure)) for each in stages]
        self._threads = threads

    def run(self, requests: Sequence[Values], options: Any = None) -> list[Values] | None:
        """Each request's outputs. None if a joined stage gets shapes for which joining is not exact."""
        requests = [dict(values) for values in requests]
        for stage, session in self._stages:
            call = partial(session.run, options=options)
            feeds = [{name: values[name] for name in stage.inputs} for values in requests]
            if stage.joined_rank and not _can_join(feeds, stage.joined_rank):
                return None
            results = self._run_joined(call, feeds) if stage.joined_rank else self._map(call, feeds)
            for values, result in zip(requests, results, strict=True):
                values.update(result)
                for name in stage.last_uses:
                    del values[name]
        return requests

    def _run_joined(self, call: Callable[[Values], Values], feeds: list[Values]) -> list[Values]:
        """The rows go in as [1, ..., 1, rows, features], of the requests' rank, so the last axis keeps its number."""
        leading = [next(iter(feed.values())).shape[:-1] for feed in feeds]
        counts = [prod(shape) for shape in leading]
        total = sum(counts)
        calls = self._threads * ceil(total / (self._threads * _MAX_ROWS))
        shares: list[Values] = [{} for _ in range(max(1, min(calls, total)))]
        for name, first in feeds[0].items():
            rows = [feed[name].reshape(count, first.shape[-1]) for feed, count in zip(feeds, counts, strict=True)]
            for share, part in zip(shares, np.array_split(np.concatenate(rows), len(shares)), strict=True):
                share[name] = np.array(part, copy=None, ndmin=first.ndim)
        parts = self._map(call, shares)
        results: list[Values] = [{} for _ in feeds]
        for name, first in parts[0].items():
            joined = first if len(parts) == 1 else np.concatenate([part[name] for part in parts], axis=-2)
            width = joined.shape[-1]
            joined = joined.reshape(total, width)
            for result, shape, count, end in zip(results, leading, counts, accumulate(counts), strict=True):
                result[name] = joined[end - count : end].reshape(*shape, width)
        return results

    def _map(self, call: Callable[[Values], Values], feeds: list[Values]) -> list[Values]:
        """This thread does a share of the work too, since the worker times a run by this thread's CPU time."""
        step = self._threads
        others = {at: _executor(step - 1).submit(call, feed) for at, feed in enumerate(feeds) if at % step}
        own = [call(feed) for feed in feeds[::step]]
        return [others[at].result() if at % step else own[at // step] for at in range(len(feeds))]


@cache
def _executor(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def _can_join(feeds: Sequence[Values], rank: int) -> bool:
    """Whether each request's inputs agree on all axes but the last, and each input's last axis is the same for all.

    Then no node of the stage broadcasts one row over others, so each row of a result depends on that row alone.
    """
    return all(
        len({array.shape[:-1] for array in feed.values()}) == 1
        and all(array.ndim == rank and array.shape[-1:] == feeds[0][name].shape[-1:] for name, array in feed.items())
        for feed in feeds
    )


class RaggedSession(ModelSession):
    """Adds ragged batches to a session. In one, every input and output is a list, with a tensor for each request.

    `folder` is a descriptor of the optimised cache that has the stages. Without it, requests run in turn.
    """

    def __init__(self, whole: Session, folder: int | None, threads: int) -> None:
        self._whole, self._threads = whole, threads
        self.device = whole.device
        self._folder = None if folder is None else os.dup(folder)
        if self._folder is not None:
            weakref.finalize(self, os.close, self._folder)

    @cached_property
    def _staged(self) -> StagedGraph | None:
        if self._folder is None:
            return None
        try:
            with open(RAGGED_STAGES, "rb", opener=partial(os.open, dir_fd=self._folder)) as file:
                staged = StagedGraph(stages_from_bytes(file.read()), self._folder, self._threads)
        except (OSError, ValueError, TypeError, GraphferryError) as error:
            log.warning("A model's ragged batches run one request at a time: %r", error)
            return None
        # The second mapping of the weights takes no more memory, but the worker's limit counts it.
        if not has_room(self._threads, current_settings.get().process_memory // _RUNS_DIVISOR):
            log.warning("A model's ragged batches run one request at a time. Raise --process-memory-mb.")
            return None
        return staged

    def stage(self, inputs: Mapping[str, Datum]) -> Mapping[str, Datum]:
        if _is_ragged(inputs):
            _ = self._staged  # loaded on first use, and here so that loading is neither timed nor interrupted
        return inputs

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Datum]:
        if not _is_ragged(inputs):
            return self._whole.run(inputs, outputs)
        requests = [dict(zip(inputs, arrays, strict=True)) for arrays in zip(*inputs.values(), strict=True)]
        options = self._whole.run_options
        results = self._staged and self._staged.run(requests, options)
        results = results or [self._whole.run(each, outputs, options) for each in requests]
        return {name: [result[name] for result in results] for name in outputs or self._whole.outputs}

    def interrupt(self) -> None:
        self._whole.interrupt()


def _is_ragged(inputs: Mapping[str, Datum]) -> bool:
    return isinstance(next(iter(inputs.values()), None), list)
