"""Times two models at batch 1 and 32 through the pool, beside a plain TorchScript loop and plain `session.run`.

    python -m benchmarks.gpu [--device cuda|cuda:N|cpu] [--write docs/gpu.md]

Every call starts and ends in host memory, with TF32 off. Each answer is first compared with PyTorch's on the CPU.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import sys
import tempfile
import time
import warnings
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
from torch import Tensor

from benchmarks.gpu.models import MODELS
from benchmarks.pages import command_line, figure, hardware, publish, table
from engine.backends.onnxruntime.cuda_provider import CPU, CUDA, gpu_index
from engine.pool.pool import Pool
from engine.resources import usable_cores
from engine.tensors.dtypes import Array
from tests.support.gpu import RUNTIMES, Built, build, pool_on, unsupported_reason

Call = Callable[[Sequence[Tensor]], Awaitable[Array]]
_BARE = {"torch": "TorchScript loop", "onnxruntime": "session.run"}
_POOLED = {"torch": "pool, PyTorch", "onnxruntime": "pool, ONNX Runtime"}
_TARGETS = {1: 2.0, 32: 0.95}
_TOLERANCE = 1e-3


def _script_loop(source: Path, device: str) -> Call:
    module = torch.jit.load(source, map_location=device)

    async def call(given: Sequence[Tensor]) -> Array:
        with torch.no_grad():
            return np.asarray(module(*(tensor.to(device) for tensor in given)).cpu())

    return call


def _session_run(built: Built, device: str) -> Call:
    providers = [CPU] if device == "cpu" else [(CUDA, {"device_id": gpu_index(device), "use_tf32": 0}), CPU]
    session = ort.InferenceSession(built.servable.files["graph"], providers=providers)

    async def call(given: Sequence[Tensor]) -> Array:
        return np.asarray(session.run(None, built.feed(given))[0])

    return call


def _pooled(pool: Pool, built: Built, device: str) -> Call:
    async def call(given: Sequence[Tensor]) -> Array:
        answer = await pool.run(built.servable, built.feed(given))
        if answer.device != device:
            raise RuntimeError(f"The pool ran the model on {answer.device}")
        return np.asarray(answer.outputs["output"])

    return call


async def _milliseconds(call: Call, requests: Sequence[Sequence[Tensor]], callers: int, seconds: float) -> float:
    """For each call, over at least two."""
    turns, started, calls = itertools.cycle(requests), time.perf_counter(), 0

    async def keep_calling() -> None:
        nonlocal calls
        while calls < 2 or time.perf_counter() - started < seconds:
            calls += 1
            await call(next(turns))

    await asyncio.gather(*(keep_calling() for _ in range(callers)))
    return 1000 * (time.perf_counter() - started) / calls


async def _measure(name: str, folder: Path, arguments: argparse.Namespace) -> dict[int, dict[str, float]]:
    device, model, source = arguments.device, MODELS[name], folder / f"{name}.pt"
    on_gpu, example = device != "cpu", model.draw(2)
    with torch.no_grad():
        traced = torch.jit.trace(model.make().eval(), example, check_trace=False)
        traced.save(source)
        requests = {rows: [model.draw(rows) for _ in range(2)] for rows in arguments.batches}
        expected = {rows: traced(*(x[-1:] for x in given[0])).numpy() for rows, given in requests.items()}
    times: dict[int, dict[str, float]] = {rows: {} for rows in requests}
    for runtime in arguments.runtimes:
        built = build(source, example, runtime)
        async with pool_on(device, usable_cores()) as pool:
            bare = _script_loop(source, device) if runtime == "torch" else _session_run(built, device)
            for (label, call), rows in itertools.product(
                ((_BARE[runtime], bare), (_POOLED[runtime], _pooled(pool, built, device))), requests
            ):
                gap = np.abs((await call(requests[rows][0]))[-1:] - expected[rows]).max()
                if not gap <= _TOLERANCE * np.abs(expected[rows]).max():
                    raise RuntimeError(f"{label} does not give PyTorch's answer for {name}")
                # A second caller lets the pool move one large request while it computes another.
                timed = partial(_milliseconds, call, requests[rows], min(rows, 2))
                for _ in range(10 if on_gpu else 1):  # every worker loads it, and plans or records these shapes
                    await timed(0)
                times[rows][label] = await timed(arguments.seconds)
                print(f"{name}, batch {rows}, {label}: {figure(times[rows][label])} ms", file=sys.stderr)
    return times


def _report(results: dict[str, dict[int, dict[str, float]]], arguments: argparse.Namespace) -> str:
    labels = [names[runtime] for names in (_BARE, _POOLED) for runtime in arguments.runtimes]
    cases = [(f"{name}, batch {rows}", rows, times) for name in results for rows, times in results[name].items()]
    targets = []
    for (case, rows, times), runtime in itertools.product(cases, arguments.runtimes):
        if rows in _TARGETS and (against := _BARE["torch" if rows == 1 else runtime]) in times:
            ratio = times[against] / times[_POOLED[runtime]]
            verdict = "met" if ratio >= _TARGETS[rows] else "missed"
            wanted = [f"≥ {_TARGETS[rows]:g}", verdict] if arguments.device != "cpu" else []
            targets.append([case, f"{_POOLED[runtime]} over {against}", f"{ratio:.2f}", *wanted])
    on_gpu = arguments.device != "cpu"
    card = torch.cuda.get_device_name(arguments.device) if on_gpu and torch.cuda.is_available() else arguments.device
    setting = f"On {card if on_gpu else 'the CPU device'}, with {hardware()}."
    return "\n\n".join([
        f"{setting} PyTorch {torch.__version__}, ONNX Runtime {ort.__version__}.",
        table(["ms a call", *labels], ([case, *(figure(times[x]) for x in labels)] for case, _, times in cases)),
        table(["case", "speed of", "ratio", *(["target", ""] if on_gpu else [])], targets),
    ])  # fmt: skip


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--device", default="cuda", type=lambda name: "cuda:0" if name == "cuda" else name)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=list(_TARGETS))
    parser.add_argument("--seconds", type=float, default=2, help="of timing for each figure")
    arguments = parser.parse_args()
    reasons = {runtime: unsupported_reason(runtime, arguments.device) for runtime in reversed(RUNTIMES)}
    arguments.runtimes = [runtime for runtime, reason in reasons.items() if not reason]
    for runtime in reasons.keys() - arguments.runtimes:
        print(f"Skipping {runtime}. {reasons[runtime]}", file=sys.stderr)
    if not arguments.runtimes:
        sys.exit("No runtime can use that device. --device cpu runs the same on the CPU.")
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as folder:
        results = {name: asyncio.run(_measure(name, Path(folder), arguments)) for name in arguments.models}
    publish(_report(results, arguments), None if arguments.device == "cpu" else arguments.write, "gpu")


if __name__ == "__main__":
    main()
