"""Streams audio through Silero's voice activity detector, a scripted model with state, and compares with PyTorch.

    python -m benchmarks.streaming [--rounds 5] [--write docs/sequences.md]

200 streams run at once, as sequences and with explicit state in turn. Then they run while workers are killed.
The model comes from the `silero-vad` package, which pip downloads.
"""

from __future__ import annotations

import asyncio
import io
import json
import random
import re
import subprocess
import sys
import time
import warnings
import zipfile
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import numpy as np
import orjson
import psutil
import torch
import uvloop

from benchmarks.pages import command_line, figure, hardware, publish, spread, table
from engine.tensors.dtypes import Array
from tests.support.service import Service, children, serving, succeeded

PACKAGE = "silero-vad==6.3"
CACHE = Path.home() / ".cache" / "graphferry-benchmarks" / PACKAGE
STREAMS, CHUNKS = 200, 50
TOLERANCE = 1e-4
OTHER_FORMS = ((8000, 256, 3), (48000, 1536, 2))
"""The sample rate, the samples in a chunk, and the rows of streams that are checked besides the usual ones."""


def download() -> bytes:
    if not any(CACHE.glob("*.whl")):
        subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", CACHE, PACKAGE], check=True)
    with zipfile.ZipFile(next(CACHE.glob("*.whl"))) as wheel:
        return wheel.read("silero_vad/data/silero_vad.jit")


def audio(rate: int, samples: int, rows: int) -> Array:
    """[chunks, rows, samples]. Each row is a gliding tone of its own, that swells and fades over noise."""
    generator, seconds = np.random.default_rng(0), np.arange(CHUNKS * samples) / rate
    phase = 2 * np.pi * (generator.uniform(90, 250, (rows, 1)) * seconds + 40 * seconds**2)
    swell = np.sin(generator.uniform(2, 9, (rows, 1)) * seconds) ** 2
    sound = 0.2 * swell * sum(np.sin(k * phase) / k for k in range(1, 12)) + generator.normal(0, 0.01, phase.shape)
    return np.ascontiguousarray(sound.astype(np.float32).reshape(rows, CHUNKS, samples).swapaxes(0, 1))


def in_pytorch(file: bytes, chunks: Array, rate: int) -> Array:
    """[chunks, rows]."""
    model = torch.jit.load(io.BytesIO(file))
    with torch.no_grad():
        return np.array([model(torch.from_numpy(chunk), rate)[:, 0].numpy() for chunk in chunks])


class SequenceLostError(Exception):
    pass


async def stream(url: str, chunks: Array, rate: int, sequence_id: int | None, scores: list[Array]) -> None:
    """Sends binary tensors over `/v2`, with so little work that the client is not what is measured."""
    reader, writer = await asyncio.open_connection(httpx.URL(url).host, httpx.URL(url).port)
    sizes = {"binary_data_size": chunks[0].nbytes}, {"binary_data_size": 8}
    inputs = [
        {"name": "x", "datatype": "FP32", "shape": chunks[0].shape, "parameters": sizes[0]},
        {"name": "sr", "datatype": "INT64", "shape": [], "parameters": sizes[1]},
    ]
    state_inputs: list[Any] = []
    state = b""
    try:
        for number, chunk in enumerate(chunks, 1):
            parameters: dict[str, Any] = {"binary_data_output": True}
            if sequence_id:
                flags = {"sequence_start": number == 1, "sequence_end": number == len(chunks)}
                parameters |= {"sequence_id": sequence_id, **flags}
            text = orjson.dumps({"inputs": inputs + state_inputs, "parameters": parameters})
            body = text + chunk.tobytes() + rate.to_bytes(8, "little") + state
            writer.write(
                b"POST /v2/models/vad/infer HTTP/1.1\r\nHost: localhost\r\nInference-Header-Content-Length: %d\r\n"
                b"Content-Length: %d\r\n\r\n%b" % (len(text), len(body), body)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            reply = await reader.readexactly(_header(head, b"\ncontent-length"))
            if not head.startswith(b"HTTP/1.1 200"):
                raise SequenceLostError if orjson.loads(reply)["code"] == "sequence_lost" else RuntimeError(reply)
            start = _header(head, b"inference-header-content-length")
            scores.append(np.frombuffer(reply, np.float32, len(chunk), start))
            state = reply[start + scores[-1].nbytes :]
            assert bool(state) != bool(sequence_id), "A sequence's reply has no state, and any other has."
            if number == 1:  # the state's shapes then stay the same
                described = orjson.loads(reply[:start])["outputs"][1:]
                state_inputs = [each | {"name": each["name"].removesuffix("_out")} for each in described]
    finally:
        writer.close()


def _header(head: bytes, name: bytes) -> int:
    return int(head.partition(name + b":")[2].partition(b"\r")[0])


def check(scores: list[Array], expected: Array) -> None:
    if scores and not (error := np.abs(np.array(scores) - expected[: len(scores)]).max()) <= TOLERANCE:
        raise SystemExit(f"A stream differs from PyTorch by {error:.1e}.")


async def kill_a_worker(service: Service, scores: list[list[Array]], after: int) -> None:
    while sum(map(len, scores)) < after:
        await asyncio.sleep(0.002)
    random.choice(children(service, "engine.worker.onnx_worker")).kill()


async def all_streams(
    service: Service, chunks: Array, expected: Array, *, kept: bool, kills: bool = False
) -> tuple[float, int]:
    """The chunks a second, and how many streams were told that they were lost. Every answer is checked."""
    scores: list[list[Array]] = [[] for _ in range(STREAMS)]
    work = [
        stream(service.url, chunks[:, n : n + 1], 16000, n + 1 if kept else None, scores[n]) for n in range(STREAMS)
    ]
    killer = kills and asyncio.create_task(kill_a_worker(service, scores, random.randrange(STREAMS * len(chunks) // 2)))
    began = time.perf_counter()
    outcomes = await asyncio.gather(*work, return_exceptions=True)
    seconds = time.perf_counter() - began
    for n, outcome in enumerate(outcomes):
        if outcome and not (kills and isinstance(outcome, SequenceLostError)):
            raise outcome
        check(scores[n], expected[:, n : n + 1])
    if killer:
        await killer
    return sum(map(len, scores)) / seconds, len([*filter(None, outcomes)])


async def lost_to_kills(service: Service, chunks: Array, expected: Array, rounds: int) -> int:
    """Kills one worker in each round, at a random point."""
    workers, lost = _workers(service), 0
    for _ in range(rounds):
        lost += (await all_streams(service, chunks, expected, kept=True, kills=True))[1]
        while _workers(service) != workers:
            await asyncio.sleep(0.1)
    return lost


def _workers(service: Service) -> list[str]:
    return re.findall(r"^graphferry_workers\{.*", service.client.get("/metrics").text, re.MULTILINE)


def server_seconds(service: Service) -> float:
    main = psutil.Process(service.process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (main, *children(service, "engine.worker.onnx_worker")))


async def measure(service: Service, file: bytes, rounds: int) -> str:
    for rate, samples, rows in OTHER_FORMS:
        for sequence_id in (1, None):
            scores: list[Array] = []
            await stream(service.url, chunks := audio(rate, samples, rows), rate, sequence_id, scores)
            check(scores, in_pytorch(file, chunks, rate))
    expected = in_pytorch(file, chunks := audio(16000, 512, STREAMS), 16000)
    rates: dict[bool, list[float]] = {False: [], True: []}
    costs: dict[bool, list[float]] = {False: [], True: []}
    for number in range(rounds + 1):  # the first warms up
        for kept in (False, True)[:: (-1) ** number]:
            before = server_seconds(service)
            rates[kept].append((await all_streams(service, chunks, expected, kept=kept))[0])
            costs[kept].append((server_seconds(service) - before) / STREAMS / CHUNKS * 1e6)
    lost = await lost_to_kills(service, chunks, expected, rounds)
    ratios = [ours / explicit for ours, explicit in zip(rates[True][1:], rates[False][1:], strict=True)]
    lines = [
        (name, figure(median(rates[kept][1:])), figure(median(costs[kept][1:])), ratio)
        for name, kept, ratio in (
            ("explicit", False, "1"),
            ("sequences", True, f"{median(ratios):.2f} ({spread(ratios)})"),
        )
    ]
    return (
        f"{table(['state', 'chunks a second', 'server CPU, µs a chunk', 'ratio of rates'], lines)}\n\n"
        f"Medians of {rounds} rounds on {hardware()}, which the client shares. With {rounds} workers killed under "
        f"{rounds * STREAMS} streams, {lost} were told `sequence_lost`. "
        f"Every answer was within {TOLERANCE} of PyTorch's."
    )


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data-dir", type=Path, help="a store that keeps the converted model for the next run")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    file = download()
    example = json.dumps({"x": audio(16000, 512, 1)[5].tolist(), "sr": 16000}).encode()
    with serving("--log-requests", "0", data_dir=arguments.data_dir) as service:
        succeeded(service.convert(file, example, name="vad"))
        publish(uvloop.run(measure(service, file, arguments.rounds)), arguments.write, "streaming")


if __name__ == "__main__":
    main()
