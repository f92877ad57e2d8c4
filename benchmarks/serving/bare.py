"""ONNX Runtime or OpenVINO with no server: each session is in a process of its own, and runs one input repeatedly."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serving.load import median_milliseconds, rate
from benchmarks.serving.models import REDUCED_TOLERANCES, Model
from engine.backends.openvino.layers import core
from engine.tensors.dtypes import Array

_TURN_SECONDS = 0.005


def _new_session(model: Model, path: Path, threads: int) -> Any:
    from benchmarks.serving.peers.session import open_session  # noqa: PLC0415  (only the children load it)

    session = open_session(str(path), threads)
    model.check(session.run(None, model.inputs())[0], 0, f"ONNX Runtime, with {path.name},")
    return session


_session = cache(_new_session)


@cache
def _openvino_call(model: Model, threads: int) -> Callable[[], object]:
    settings = {"INFERENCE_PRECISION_HINT": "bf16", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    request = core().compile_model(model.exported, "CPU", settings).create_infer_request()
    model.check(request.infer(model.inputs())[0], 0, "OpenVINO", REDUCED_TOLERANCES["bfloat16"])
    return partial(request.infer, model.inputs(), share_inputs=True)


def _finish_times(model: Model, threads: int, seconds: float, bfloat16: bool = False) -> Array:
    if bfloat16:
        run = _openvino_call(model, threads)
    else:
        run = partial(_session(model, model.exported, threads).run, None, model.inputs())
    times = [time.perf_counter()]
    while len(times) < 3 or times[-1] < times[0] + seconds:
        run()
        times.append(time.perf_counter())
    return np.array(times)


def _cpu_milliseconds(model: Model, paths: Sequence[Path], seconds: float) -> list[float]:
    """The sessions are new and their order is drawn, since a session's speed depends on where its weights lie."""
    random, feed = np.random.default_rng(), model.inputs()
    runs = {at: _new_session(model, paths[at], 1).run for at in random.permutation(len(paths))}
    calls = max(1, round(_TURN_SECONDS * 1e3 / median_milliseconds(_finish_times(model, 1, _TURN_SECONDS))))
    turns: list[Array] = []
    deadline = time.monotonic() + seconds
    while not turns or time.monotonic() < deadline:
        turns.append(np.zeros(len(paths)))
        for at in random.permutation(len(paths)):
            runs[at](None, feed)  # brings its weights back into the cache
            started = time.thread_time()
            for _ in range(calls):
                runs[at](None, feed)
            turns[-1][at] = (time.thread_time() - started) * 1e3 / calls
    return list(map(float, np.median(levelled(np.array(turns)), axis=0)))


def levelled(times: Array) -> Array:
    """Scales each row to the usual sum. The machine's speed wanders from row to row, and the ratios within one stay."""
    sums = times.sum(axis=1, keepdims=True)
    return np.asarray(times * np.median(sums) / sums)


class Bare:
    def __init__(self, processes: Sequence[ProcessPoolExecutor]) -> None:
        self._processes = processes

    def throughput(self, model: Model, seconds: float, *, bfloat16: bool = False) -> float:
        """With a process of one thread on each core."""
        running = [each.submit(_finish_times, model, 1, seconds, bfloat16) for each in self._processes]
        return sum(rate(future.result()) for future in running)

    def latency(self, model: Model, seconds: float) -> float:
        """With one process that has a thread on each core."""
        times = self._processes[0].submit(_finish_times, model, len(self._processes), seconds).result()
        return median_milliseconds(times)

    def cpu_milliseconds(self, model: Model, paths: Sequence[Path], seconds: float) -> list[float]:
        """For one run of each file on one thread. The files take short turns, so that they meet the same noise."""
        return self._processes[0].submit(_cpu_milliseconds, model, paths, seconds).result()


@contextmanager
def bare_runtime(cores: int) -> Iterator[Bare]:
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        yield Bare([stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(cores)])
