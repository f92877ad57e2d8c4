"""Two one-core Ray nodes against the local pool, in interleaved rounds, and what a call costs each process."""

from __future__ import annotations

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from statistics import median

import psutil

from benchmarks.pages import command_line, figure, hardware, publish, spread, table
from benchmarks.serving.load import CONNECTIONS, median_milliseconds, rate, reply_times
from benchmarks.serving.models import TITLES, Model, cached_model
from tests.support.cluster.nodes import RayNode, loopback_cluster, suspended
from tests.support.protocols import V2_BINARY, Request, request
from tests.support.service import Service, serving, succeeded

TARGET = 0.8
LOCAL, RAY = "local pool", "two Ray nodes"
_LOADS = (("resnet", CONNECTIONS), ("mlp", CONNECTIONS), ("mlp", 1))
"""The first has the target. In the last, each request is a call of its own."""
_MAIN, _DRIVER, _ACTORS, _DAEMONS, _WORKERS = _PARTS = "main process", "driver", "actors", "Ray's daemons", "workers"
_MARKS = {"engine.cluster.driver": _DRIVER, "ray::Actor": _ACTORS, "engine.worker.onnx_worker": _WORKERS}


@dataclass(frozen=True)
class Entrant:
    service: Service
    nodes: Sequence[RayNode] = ()

    def request(self, model: Model, case: int = 0) -> Request:
        return request(V2_BINARY, self.service.url, model.name, model.inputs(case))

    def processes(self) -> list[tuple[str, psutil.Process]]:
        main = psutil.Process(self.service.process.pid)
        families = [(_MAIN, [main, *main.children(recursive=True)]), *((_DAEMONS, n.family()) for n in self.nodes)]
        found = []
        for otherwise, family in families:
            for process in family:
                with suppress(psutil.Error):
                    command = " ".join(process.cmdline())
                    found.append((next((_MARKS[mark] for mark in _MARKS if mark in command), otherwise), process))
        return found

    def cpu_seconds(self) -> Counter[str]:
        seconds: Counter[str] = Counter()
        for part, process in self.processes():
            seconds[part] += sum(process.cpu_times()[:2])
        return seconds

    def settle(self) -> None:
        """Until both workers are up, and the converters have left."""
        while True:
            processes = self.processes()
            converting = False
            for _, process in processes:
                with suppress(psutil.Error):
                    converting |= "engine.convert.service.forkserver" in process.cmdline()
            if not converting and [part for part, _ in processes].count(_WORKERS) == 2:
                return
            time.sleep(0.2)


@dataclass(frozen=True)
class Round:
    rate: float
    milliseconds: float
    """Between one reply and the next."""
    cpu_milliseconds: dict[str, float]
    """For each request."""


@contextmanager
def _entrants(models: Sequence[Model]) -> Iterator[dict[str, Entrant]]:
    flags = "--device", "cpu", "--fronts", "1", "--converter-idle", "2"
    with ExitStack() as stack:
        cluster = stack.enter_context(loopback_cluster())
        nodes = cluster.add(head=True), cluster.add()
        on_ray = stack.enter_context(serving(*flags, "--ray", cluster.address, env=cluster.environment))
        entrants = {LOCAL: Entrant(stack.enter_context(serving(*flags, "--workers", "2"))), RAY: Entrant(on_ray, nodes)}
        for name, entrant in entrants.items():
            for model in models:
                succeeded(entrant.service.convert(model.traced.read_bytes(), name=model.name))
            entrant.settle()
            for model in models:
                reply_times(entrant.request(model), CONNECTIONS, 2)  # it reaches both workers, and is timed there
                for case in range(model.case_count):
                    model.check(entrant.request(model, case).send(entrant.service.client), case, name)
        yield entrants


def _round(entrant: Entrant, model: Model, connections: int, seconds: int) -> Round:
    before = entrant.cpu_seconds()
    times = reply_times(entrant.request(model), connections, seconds)
    used = entrant.cpu_seconds() - before
    # It queues behind what the load left running, which the next round must not pay for.
    model.check(entrant.request(model, 1).send(entrant.service.client), 1, entrant.service.url)
    return Round(rate(times), median_milliseconds(times), {part: 1e3 * used[part] / len(times) for part in _PARTS})


def _report(results: dict[tuple[str, int], dict[str, list[Round]]], setting: str) -> tuple[str, float]:
    speeds, costs, ratios = [], [], []
    for (model, connections), rounds in results.items():
        title = f"{TITLES[model]}, {connections} connection{'s' * (connections > 1)}"
        shares = [ours.rate / theirs.rate for ours, theirs in zip(rounds[RAY], rounds[LOCAL], strict=True)]
        ratios.append(median(shares))
        rates = [figure(median(each.rate for each in rounds[name])) for name in (LOCAL, RAY)]
        speeds.append([title, *rates, f"{ratios[-1]:.2f}", spread(shares)])
        cost = {part: median(each.cpu_milliseconds[part] for each in rounds[RAY]) for part in _PARTS}
        costs.append([title, *map(figure, cost.values()), figure(1e3 / max(cost[_MAIN], cost[_DRIVER]))])
    lone = [figure(median(each.milliseconds for each in results[_LOADS[-1]][name])) for name in (LOCAL, RAY)]
    parts = [
        setting,
        table(["requests/s, binary tensors", LOCAL, RAY, "ratio", "range of the rounds"], speeds),
        f"The target for ResNet-18 is {TARGET}: {'met' if ratios[0] >= TARGET else 'missed'}. A lone small request "
        f"takes {lone[0]} ms locally, and {lone[1]} ms through Ray.",
        table(["CPU ms for each request on Ray", *_PARTS, "requests/s that fill a core of the server"], costs),
    ]
    return "\n\n".join(parts), ratios[0]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=int, default=5, choices=range(1, 11), help="of a round of ResNet-18")
    arguments = parser.parse_args()
    models = {name: cached_model(name) for name, _ in _LOADS}
    results: dict[tuple[str, int], dict[str, list[Round]]] = {load: defaultdict(list) for load in _LOADS}
    with _entrants(list(models.values())) as entrants:
        for (model, connections), rounds in results.items():
            seconds = arguments.seconds if model == "resnet" else 1
            for _ in range(arguments.rounds):
                for name, other in ((LOCAL, RAY), (RAY, LOCAL)):
                    # Ray is never quite idle, and the local pool must not pay for that.
                    with suspended([process for _, process in entrants[other].processes()]):
                        rounds[name].append(_round(entrants[name], models[model], connections, seconds))
    setting = (
        f"Medians of {arguments.rounds} interleaved rounds, with Ray {version('ray')}. The load, the server and both "
        f"nodes share {hardware()}, with no GPU."
    )
    text, ratio = _report(results, setting)
    publish(text, arguments.write)
    sys.exit(ratio < TARGET)


if __name__ == "__main__":
    main()
