"""Times `/v1/embeddings` beside Infinity and fastembed, and JPEG requests beside binary tensors. It needs wrk.

    python -m benchmarks.processing.speed --write docs/text-and-images.md
    python -m benchmarks.processing.speed --parts images --rounds 2 --seconds 2

All run in float32, and take turns in each round. Answers are checked before and after each measurement. It exits with
an error if a target is missed.
"""

from __future__ import annotations

import argparse
import io
import signal
import sys
import tempfile
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import orjson
from PIL import Image

from benchmarks.pages import command_line, figure, hardware, publish, spread, table
from benchmarks.processing import peers
from benchmarks.processing.models import MINILM, ONNX, RESNET, TRACED, jpegs, model_folder, store
from benchmarks.samples import sentences
from benchmarks.serving.load import CONNECTIONS, rate, reply_times
from engine.convert.processing.preprocessor import read_preprocessor
from engine.processing.images import prepare
from engine.settings import integer
from engine.tensors.dtypes import Array
from tests.support.protocols import V2_BINARY, Request, request
from tests.support.service import serving, succeeded

_SENTENCES, _TOLERANCE = 256, 1e-3
_LOADS = {"1 sentence a request, 16 connections": (1, CONNECTIONS), "16 sentences a request, 4 connections": (16, 4)}
_PEERS = {
    "Infinity, ONNX Runtime, batches of 32": partial(peers.infinity, engine="optimum", batch_size=32),
    "Infinity, ONNX Runtime, batches of 4": partial(peers.infinity, engine="optimum", batch_size=4),
    "Infinity, PyTorch, batches of 8": partial(peers.infinity, engine="torch", batch_size=8),
    "FastAPI and fastembed, unbatched": partial(peers.fastembed, batch_size=1),
    "FastAPI and fastembed, sorted batches of 4": partial(peers.fastembed, batch_size=4),
}
_JSON = {"Content-Type": "application/json"}


@dataclass
class Load:
    requests: Sequence[Request]
    expected: Sequence[Array]
    """For each request, one row for each sentence or image."""
    read: Callable[[Request, httpx.Response], Array]
    connections: int = CONNECTIONS
    rates: list[float] = field(default_factory=list)

    def check(self, client: httpx.Client) -> None:
        """Different requests at once, so that a server that batches must give each its own answer."""

        def check_one(number: int) -> None:
            sent, expected = self.requests[number % len(self.requests)], self.expected[number % len(self.requests)]
            answer = self.read(sent, sent.post(client))
            if answer.shape != expected.shape or not np.abs(answer - expected).max() <= _TOLERANCE:
                raise RuntimeError(f"{sent.url} gives a wrong answer")

        with ThreadPoolExecutor(self.connections) as pool:
            list(pool.map(check_one, range(self.connections)))

    def measure(self, client: httpx.Client, seconds: int) -> None:
        self.rates.append(rate(reply_times(self.requests, self.connections, seconds)) * len(self.expected[0]))
        self.check(client)  # it queues behind the requests that wrk left, which must not run into the next measurement


@dataclass
class Contest:
    title: str
    ours: Mapping[str, Load]
    others: Mapping[str, Load]
    target: float
    """For each of ours, as a multiple of the best of the others."""

    def ratios(self, load: Load) -> list[float]:
        best = max(self.others.values(), key=lambda other: median(other.rates))
        return [own / other for own, other in zip(load.rates, best.rates, strict=True)]

    def report(self) -> str:
        rows = [
            [name, figure(median(load.rates)), f"{median(self.ratios(load)):.2f}", spread(self.ratios(load))]
            for name, load in {**self.ours, **self.others}.items()
        ]
        return table([self.title, "a second", f"ratio; the target is {self.target}", "range"], rows)


def _vectors(_: Request, reply: httpx.Response) -> Array:
    return np.array([np.frombuffer(b64decode(each["embedding"]), "<f4") for each in succeeded(reply)["data"]])


def _text_contests(url: str, stack: ExitStack, scratch: Path) -> Iterator[Contest]:
    folder, texts = model_folder(MINILM), sentences(_SENTENCES)
    expected = peers.reference_embeddings(folder, texts)
    store(url, folder / ONNX, "minilm")
    store(url, folder / TRACED, "traced")
    urls = {
        name: stack.enter_context(start(folder, Path(tempfile.mkdtemp(dir=scratch)))) for name, start in _PEERS.items()
    }

    def load(base: str, model: str, size: int, connections: int) -> Load:
        parts = [slice(start, start + size) for start in range(0, len(texts), size)]
        bodies = (orjson.dumps({"model": model, "input": texts[part], "encoding_format": "base64"}) for part in parts)
        requests = [Request(f"{base}/v1/embeddings", _JSON, body) for body in bodies]
        return Load(requests, [expected[part] for part in parts], _vectors, connections)

    for title, shape in _LOADS.items():
        ours = {"graphferry, the peers' ONNX file": load(url, "minilm", *shape)}
        ours["graphferry, TorchScript"] = load(url, "traced", *shape)
        yield Contest(
            f"MiniLM, {title}", ours, {name: load(base, "minilm", *shape) for name, base in urls.items()}, 1.3
        )


def _image_contest(url: str, client: httpx.Client) -> Contest:
    """The JPEGs must give the answers of their tensors. benchmarks.processing.agreement checks those."""
    folder, files = model_folder(RESNET), jpegs()
    store(url, folder / TRACED, "resnet")
    plan = read_preprocessor((folder / "preprocessor_config.json").read_bytes())
    pixels = (prepare(Image.open(io.BytesIO(file)), plan, "A photograph", 64) for file in files)
    tensors = [request(V2_BINARY, url, "resnet", {"pixel_values": each[None]}) for each in pixels]
    expected = [each.send(client) for each in tensors]
    bodies = (orjson.dumps({"model": "resnet", "images": b64encode(file).decode()}) for file in files)
    forms = (httpx.Request("POST", url, data={"model": "resnet"}, files={"image": file}) for file in files)
    ours = {
        "JPEG as base64": [Request(f"{url}/infer", _JSON, body) for body in bodies],
        "JPEG in a form": [
            Request(f"{url}/infer", {"Content-Type": f.headers["content-type"]}, f.read()) for f in forms
        ],
    }
    loads = {name: Load(requests, expected, Request.read) for name, requests in ours.items()}
    others = {"binary tensor": Load(tensors, expected, Request.read)}
    return Contest(f"ResNet-50, {CONNECTIONS} connections", loads, others, 0.85)


def _arguments() -> argparse.Namespace:
    parser = command_line(__doc__)
    parser.add_argument("--parts", nargs="+", choices=("text", "images"), default=("text", "images"))
    parser.add_argument("--rounds", type=integer(1), default=5, help="default: 5")
    parser.add_argument("--seconds", type=integer(1), default=3, help="of each measurement; default: 3")
    return parser.parse_args()


def main() -> None:
    options = _arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that the servers are stopped too
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours = stack.enter_context(serving("--device", "cpu", stderr=stack.enter_context((scratch / "log").open("wb"))))
        client = stack.enter_context(httpx.Client(timeout=300, trust_env=False))
        contests = [_image_contest(ours.url, client)] if "images" in options.parts else []
        contests += _text_contests(ours.url, stack, scratch) if "text" in options.parts else ()
        loads = [load for each in contests for load in (*each.ours.values(), *each.others.values())]
        for load in loads:
            load.check(client)
        for number in range(options.rounds):
            print(f"Round {number + 1} of {options.rounds}", file=sys.stderr)
            for load in reversed(loads) if number % 2 else loads:
                load.measure(client, options.seconds)
    note = f"On {hardware()}. Medians of {options.rounds} rounds of {options.seconds} s, in sentences or images."
    publish("\n\n".join([note, *(each.report() for each in contests)]), options.write, "speed")
    is_met = all(median(each.ratios(load)) >= each.target for each in contests for load in each.ours.values())
    sys.exit(0 if is_met else "A target was missed.")


if __name__ == "__main__":
    main()
