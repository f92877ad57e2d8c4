"""Kills workers and abandons endless requests under load, with conversions alongside. Checks answers and leftovers.

python -m benchmarks.faults --write docs/benchmarks.md
"""

from __future__ import annotations

import io
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import httpx
import numpy as np
import psutil
import torch

from benchmarks.pages import command_line, figure, hardware, publish, table
from benchmarks.serving.memory import await_idle_converter, family, footprint
from engine.tensors.dtypes import Array
from tests.support.protocols import NATIVE, V2_BINARY, V2_JSON, Request, request
from tests.support.service import Service, children, serving, succeeded

RIGHT, ABANDONED, WRONG, HUNG = "right", "abandoned", "WRONG", "HUNG"
_DOCUMENTED = {"503 worker_crashed", "503 overloaded", "503 device_unavailable"}
_HUNG_SECONDS, _KILL_SECONDS, _ABANDON_SECONDS, _CASES = 60, 3.0, 5.0, 64
_MEMORY_SLACK = 1.1
"""Heaps do not shrink to the byte."""


class Case(NamedTuple):
    request: Request
    expected: Array


class Resources(NamedTuple):
    megabytes: float
    descriptors: int
    shared_objects: int
    processes: int


class _Looping(torch.nn.Module):
    __constants__ = ("endless",)
    endless = 12345.0
    """The first number of an input on which it never ends."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        while bool(x[0, 0] == self.endless):
            x = x.abs()
        return 2 * x


@dataclass(frozen=True)
class Subject:
    name: str
    module: torch.nn.Module
    row: tuple[int, ...]
    runtime: str = "onnxruntime"

    @property
    def loops(self) -> bool:
        return isinstance(self.module, _Looping)

    def convert(self, service: Service) -> httpx.Response:
        file = io.BytesIO()
        module, example = self.module.eval(), torch.ones(2, *self.row)
        torch.jit.save(torch.jit.script(module) if self.loops else torch.jit.trace(module, example), file)
        signature = [{"name": "x", "shape": ["batch", *self.row]}]
        return service.convert(file.getvalue(), name=self.name, runtime=self.runtime, signature=signature)

    def cases(self, service: Service, count: int) -> list[Case]:
        """Each has its own numbers, so that an answer meant for another shows."""
        cases = []
        for number in range(count):
            x, form = torch.randn(1 + number % 4, *self.row), (NATIVE, V2_JSON, V2_BINARY)[number % 3]
            cases.append(Case(request(form, service.url, self.name, {"x": x.numpy()}), self.module(x).detach().numpy()))
        return cases


def _mlp(*last: torch.nn.Module) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10), *last)


def _subjects() -> list[Subject]:
    layers = torch.nn.Conv2d(3, 32, 3), torch.nn.ReLU(), torch.nn.Conv2d(32, 32, 3), torch.nn.AvgPool2d(20)
    return [
        Subject("merged", _mlp(), (64,)),
        Subject("unmerged", _mlp(torch.nn.Softmax(0)), (64,)),
        Subject("images", torch.nn.Sequential(*layers), (3, 84, 84)),
        Subject("pytorch", _mlp(), (64,), "torch"),
        Subject("looping", _Looping(), (4,)),
        Subject("looping-pytorch", _Looping(), (4,), "torch"),
    ]


def _refusal(reply: httpx.Response) -> str:
    return f"{reply.status_code} {reply.json().get('code')}"


def _ask(client: httpx.Client, case: Case) -> str:
    try:
        reply = case.request.post(client)
    except httpx.TimeoutException:
        return HUNG
    except httpx.TransportError as error:
        return type(error).__name__
    if not reply.is_success:
        return _refusal(reply)
    answer = case.request.read(reply)
    return RIGHT if answer.shape == case.expected.shape and np.allclose(answer, case.expected, atol=1e-4) else WRONG


def _client(models: list[list[Case]], seed: int, goes_on: Callable[[], bool]) -> Counter[str]:
    """It keeps to one model, or soon every client would be waiting for the slowest."""
    cases, random, outcomes = models[seed % len(models)], np.random.default_rng(seed), Counter[str]()
    with httpx.Client(timeout=_HUNG_SECONDS, trust_env=False, verify=False) as client:  # certificates are slow to load
        while goes_on():
            outcomes[_ask(client, cases[random.integers(len(cases))])] += 1
    return outcomes


def _converter(service: Service, stop: threading.Event) -> Counter[str]:
    outcomes = Counter[str]()
    while not stop.is_set():
        subject = Subject("passing", _mlp(), (64,))
        if (reply := subject.convert(service)).is_success:
            outcomes[_ask(service.client, subject.cases(service, 1)[0])] += 1
            service.client.delete(f"/models/{subject.name}").raise_for_status()
        else:
            outcomes[_refusal(reply)] += 1
    return outcomes


def _abandoner(service: Service, subject: Subject, stop: threading.Event) -> Counter[str]:
    """Gives up on an endless request and its retry, and then checks that the model still answers."""
    random, outcomes, cases = np.random.default_rng(0), Counter[str](), subject.cases(service, _CASES)
    x = np.full((1, *subject.row), _Looping.endless, np.float32)
    with httpx.Client(trust_env=False, verify=False) as client:
        while not stop.wait(random.exponential(_ABANDON_SECONDS)):
            for form in (NATIVE, V2_BINARY):
                client.timeout = httpx.Timeout(random.uniform(0.1, 1))
                outcome = _ask(client, Case(request(form, service.url, subject.name, {"x": x}), x))
                outcomes[ABANDONED if outcome == HUNG else outcome] += 1
            client.timeout = httpx.Timeout(_HUNG_SECONDS)
            outcomes[_ask(client, cases[random.integers(len(cases))])] += 1
    return outcomes


def _killer(service: Service, stop: threading.Event) -> int:
    random, kills = np.random.default_rng(0), 0
    while not stop.wait(random.exponential(_KILL_SECONDS)):
        if workers := children(service, "engine.worker.onnx_worker", "engine.worker.torch_worker"):
            with suppress(psutil.NoSuchProcess):
                workers[random.integers(len(workers))].kill()
                kills += 1
    return kills


def _at_rest(service: Service, cases: list[list[Case]], clients: int) -> Resources:
    """After a calm spell, in which every worker loads every model."""
    end = time.monotonic() + 10
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda seed: _client(cases, seed, lambda: time.monotonic() < end), range(clients)))
    await_idle_converter(service.process.pid)
    time.sleep(6)  # idle connections close, and workers hand freed memory back
    processes = family(service.process.pid)
    maps = [region.path for process in processes for region in process.memory_maps()]
    shared = sum(path.startswith(("/dev/shm", "/memfd:", "/SYSV")) for path in maps)
    descriptors = sum(process.num_fds() for process in processes)
    return Resources(footprint(service.process.pid).proportional, descriptors, shared, len(processes))


def _stats(outcomes: Counter[str]) -> str:
    return ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--clients", type=int, default=64, help="default: 64")
    parser.add_argument("--seconds", type=int, default=300, help="default: 300")
    options, stop = parser.parse_args(), threading.Event()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with serving("--converter-idle", "3") as service:
        cases, subjects = [], _subjects()
        for subject in subjects:
            succeeded(subject.convert(service))
            cases.append(subject.cases(service, _CASES))
        before = _at_rest(service, cases, options.clients)
        with ThreadPoolExecutor(options.clients + len(subjects) + 2) as pool:
            asking = [pool.submit(_client, cases, n, lambda: not stop.is_set()) for n in range(options.clients)]
            converting, killing = pool.submit(_converter, service, stop), pool.submit(_killer, service, stop)
            abandoning = [pool.submit(_abandoner, service, each, stop) for each in subjects if each.loops]
            try:
                time.sleep(options.seconds)
            finally:
                stop.set()
        answers, conversions = sum((each.result() for each in asking), Counter[str]()), converting.result()
        abandoned = sum((each.result() for each in abandoning), Counter[str]())
        after = _at_rest(service, cases, options.clients)
    labels = "memory, MB", "descriptors", "mappings of shared memory", "processes"
    rows = [
        ("workers killed", str(killing.result())),
        ("requests", _stats(answers)),
        ("endless requests, and a finite one after each two", _stats(abandoned)),
        ("models converted, run and deleted", _stats(conversions)),
        *((label, f"{figure(a)} before, {figure(b)} after") for label, a, b in zip(labels, before, after, strict=True)),
    ]
    head = f"{options.clients} clients for {options.seconds} s", hardware()
    publish(table(head, rows), options.write, "faults")
    leaked = after.megabytes > _MEMORY_SLACK * before.megabytes or any(np.greater(after[1:], before[1:]))
    unexpected = (answers + conversions + abandoned).keys() - {RIGHT, ABANDONED, *_DOCUMENTED}
    sys.exit("A target was missed." if leaked or unexpected else 0)


if __name__ == "__main__":
    main()
