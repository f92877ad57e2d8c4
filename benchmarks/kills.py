"""Kills the server with SIGKILL during uploads, again and again, and checks its store after each restart.

Each kill waits for one moment in an upload's life, which it sees in the data folder, so that brief ones are hit too.
Before each restart one stored file is damaged as well, which must cost no model, name or right answer.
"""

from __future__ import annotations

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import numpy as np
import psutil
from onnx import TensorProto, helper, numpy_helper

from benchmarks.pages import command_line, hardware, publish, table
from engine.resources import usable_cores
from engine.tensors.dtypes import Array
from tests.support.service import Service, serving

_WIDTH = 600
"""The model is then large enough to be prepared, in a fork of its converter."""
_MOMENTS = {
    "receiving the upload": "staging/tmp*/source",
    "converting": "staging/tmp*/build-1/stage",
    "preparing, in a fork": "staging/tmp*/build-1/cpu-*",
    "renamed into the store": "models/*",
    "writing the name": "names.sqlite-journal",
    "just acknowledged": None,
}
"""With what newly appears in the data folder at that moment."""
_DAMAGED = (
    "models/*/build-*/model.onnx",
    "models/*/build-*/cpu-*/weights",
    "models/*/build-*/model.json",
    "names.sqlite",
)
_FAULTS = ("acknowledged, then lost", "half-written", "leftovers after the restart", "children that outlived it")
_X = np.ones((1, _WIDTH), np.float32)


def _weights(number: int) -> Array:
    return np.full((_WIDTH, _WIDTH), number, np.float32)


def _model(number: int) -> bytes:
    """Its output is named after its number, so that its right answer is known even if it has no name."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, _WIDTH]) for name in ("x", f"y{number}"))
    node = helper.make_node("MatMul", ["x", "w"], [y.name])
    graph = helper.make_graph([node], "product", [x], [y], [numpy_helper.from_array(_weights(number), "w")])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return bytes(model.SerializeToString())


@dataclass
class _Trial:
    """One data folder, and the servers that use it in turn."""

    data: Path
    acknowledged: set[int] = field(default_factory=set)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)

    def run(self, kills: list[tuple[int, str]]) -> Counter[tuple[str, str]]:
        previous = None
        for kill in [*kills, None]:
            leftovers = set(self.data.glob("staging/*"))
            flags = ("--device", "cpu", "--workers", "1")
            with serving(*flags, data_dir=self.data, ready="/healthz", stderr=subprocess.DEVNULL) as service:
                if previous:
                    self.counts[previous, _FAULTS[2]] += sum(path.exists() for path in leftovers)
                    self._check(service, previous)
                if kill:
                    self._kill(service, *kill)
                    previous = kill[1]
                    self._damage(*kill)
        return self.counts

    def _kill(self, service: Service, number: int, moment: str) -> None:
        pattern = _MOMENTS[moment]
        before = set(self.data.glob(pattern)) if pattern else set()
        server = psutil.Process(service.process.pid)
        with ThreadPoolExecutor(1) as thread:
            upload = thread.submit(service.convert, _model(number), name=f"m{number}")
            if moment != "receiving the upload":
                _wait(upload, lambda: any(self.data.glob("staging/tmp*/build-1/*")), 0.005)
            _wait(upload, lambda: bool(pattern and set(self.data.glob(pattern)) - before), 0)
            server.suspend()  # it is killed just as it is now, once its children are listed
            family = server.children(recursive=True)
            server.kill()
        self.counts[moment, "kills"] += 1
        with suppress(httpx.TransportError):
            upload.result().raise_for_status()
            self.acknowledged.add(number)
            self.counts[moment, "acknowledged"] += 1
        deadline = time.monotonic() + 2
        while any(map(_is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.01)
        self.counts[moment, _FAULTS[3]] += sum(map(_is_alive, family))

    def _damage(self, number: int, moment: str) -> None:
        """Zeroes the middle of a file, or cuts it there, and leaves a stray folder beside a build."""
        choose = random.Random(number).choice
        if not (paths := [path for pattern in _DAMAGED for path in sorted(self.data.glob(pattern))[:1]]):
            return
        path = choose(paths)
        size = path.stat().st_size
        with path.open("r+b") as file:
            file.seek(size // 4)
            if choose((True, False)):
                file.write(bytes(size // 2))
            else:
                file.truncate()
        for folder in sorted(self.data.glob("models/*"))[:1]:
            (folder / "build-1.bak").mkdir(exist_ok=True)
        self.counts[moment, "files damaged"] += 1

    def _check(self, service: Service, moment: str) -> None:
        listed = service.client.get("/models").json().get("models", [])
        whole = {}
        for model in listed:
            number = int(model["outputs"][0]["name"][1:])
            with suppress(RuntimeError):
                is_right = np.array_equal(service.outputs(model, [_X])[0], _X @ _weights(number))
                if is_right and (self.data / "models" / model["id"] / "source").read_bytes() == _model(number):
                    whole[number] = model["names"]
        self.counts[moment, _FAULTS[0]] += sum(whole.get(number) != [f"m{number}:1"] for number in self.acknowledged)
        self.counts[moment, _FAULTS[1]] += len(list(self.data.glob("models/*"))) - len(whole)


def _wait(upload: Future[httpx.Response], has_come: Callable[[], bool], pause: float) -> None:
    while not upload.done() and not has_come():
        time.sleep(pause)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--stores", type=int, default=min(usable_cores(), 4), help="data folders, tried side by side")
    arguments = parser.parse_args()
    kills = [(number, list(_MOMENTS)[number % len(_MOMENTS)]) for number in range(arguments.kills)]
    random.Random(0).shuffle(kills)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.stores) as threads:
        trials = [
            threads.submit(_Trial(Path(scratch, str(number))).run, kills[number :: arguments.stores])
            for number in range(arguments.stores)
        ]
        counts = sum((trial.result() for trial in trials), Counter[tuple[str, str]]())
    columns = ("kills", "acknowledged", "files damaged", *_FAULTS)
    rows = [[moment, *(str(counts[moment, column]) for column in columns)] for moment in _MOMENTS]
    publish(f"On {hardware()}:\n\n{table(['moment', *columns], rows)}", arguments.write, "kills")
    return int(any(column in _FAULTS for _, column in counts))


if __name__ == "__main__":
    sys.exit(main())
