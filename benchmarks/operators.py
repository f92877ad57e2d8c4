"""Scores the service, and PyTorch's two routes, on samples from PyTorch's operator database.

    python -m benchmarks.operators [--dtypes float32 int64 ...] [--draw WORD] [--no-peers]

A case passes if every set of inputs gives PyTorch's shapes, dtypes and values: for us, both over /infer and from the
download in stock ONNX Runtime. It is refused if there is an error instead, and wrong if there is neither.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from benchmarks.opinfo import Case, cases
from benchmarks.peers import deprecated_exporter, ts2ep_exporter
from benchmarks.service import Service, decode, npz, serving
from engine.runtimes.onnx_runtime import ort  # type: ignore[attr-defined]
from engine.tensors.dtypes import Array

VERDICTS = PASS, REFUSED, WRONG, BROKEN = "pass", "refused", "wrong", "broken"
Exporter = Callable[[bytes, Sequence[torch.Tensor]], bytes]


def agree(got: Sequence[Array], expected: Sequence[Array], narrowed: bool = False) -> bool:
    def same(a: Array, b: Array) -> bool:
        if (a.shape, a.dtype) != (b.shape, b.dtype) or b.dtype.kind != "f":
            return a.dtype == b.dtype and np.array_equal(a, b)
        relative = {2: 1e-2, 4: 1e-3, 8: 1e-3 if narrowed else 1e-6}[b.itemsize]
        sizes = np.append(np.abs(b[np.isfinite(b)]).astype(float), 0)
        scale = max(float(np.median(sizes)), min(1, sizes.max()), 0.01)
        return np.allclose(a, b, relative, scale * relative / (1 if b.itemsize == 2 else 10), equal_nan=True)

    return len(got) == len(expected) and all(map(same, got, expected))


def run_stock(model: bytes, inputs: Sequence[Array]) -> list[Array]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return list(session.run(None, {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}))


def judge_service(service: Service, case: Case) -> str:
    example = case.runs[0][0]
    reply = service.convert(case.file, npz(example), signature=[{"shape": array.shape} for array in example])
    if reply.is_error:
        return BROKEN if reply.is_server_error else REFUSED
    model = reply.json()
    narrowed = any(warning["code"] == "precision_reduced" for warning in model["warnings"])
    download = service.client.get(f"/models/{model['id']}/onnx").content
    for inputs, expected in case.runs:
        if (reply := service.infer(model, inputs)).is_error:
            return BROKEN if reply.is_server_error else REFUSED
        served = [decode(tensor) for tensor in reply.json()["outputs"].values()]
        if not (agree(served, expected, narrowed) and agree(run_stock(download, inputs), expected, narrowed)):
            return WRONG
    return PASS


def judge_peer(exporter: Exporter, case: Case) -> str:
    try:
        model = exporter(case.file, [torch.tensor(array) for array in case.runs[0][0]])
        return PASS if all(agree(run_stock(model, inputs), expected) for inputs, expected in case.runs) else WRONG
    except Exception:
        return REFUSED


def peer_verdicts(exporter: Exporter, corpus: Sequence[Case]) -> Iterator[str]:
    """Each case in a forked process, since some crash. A crash counts as a refusal."""
    judge_peer(exporter, corpus[0])
    running = 0
    for case in [*corpus, None]:
        while running >= ((os.cpu_count() or 1) if case else 1):
            status, running = os.waitstatus_to_exitcode(os.wait()[1]), running - 1
            yield VERDICTS[status] if 0 <= status < len(VERDICTS) else REFUSED
        if case and os.fork() == 0:
            signal.alarm(120)
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            os._exit(VERDICTS.index(judge_peer(exporter, case)))
        running += 1


def report(dtype: str, route: str, verdicts: Sequence[str]) -> None:
    counts = Counter(verdicts)
    cells = " | ".join(str(counts[verdict]) for verdict in VERDICTS)
    print(f"| {dtype} | {route} | {len(verdicts)} | {cells} | {counts[PASS] / len(verdicts):.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int64", "float64", "float16", "bool"])
    parser.add_argument("--draw", default="")
    parser.add_argument("--no-peers", action="store_true", help="the peers run on float32 only, and take the most time")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    faults = []
    print(f"| dtype | route | cases | {' | '.join(VERDICTS)} | share |\n" + "|---" * 8 + "|", flush=True)
    for dtype in options.dtypes:
        corpus = list(cases(getattr(torch, dtype), 2 if dtype == "float32" else 1, options.draw))
        with serving() as service, ThreadPoolExecutor(2) as threads:
            verdicts = list(threads.map(partial(judge_service, service), corpus))
        report(dtype, "graphferry", verdicts)
        faults += [
            f"{dtype} {case.name}" for case, verdict in zip(corpus, verdicts, strict=True) if verdict in (WRONG, BROKEN)
        ]
        for exporter in (deprecated_exporter, ts2ep_exporter) if dtype == "float32" and not options.no_peers else ():
            report(dtype, exporter.__name__, list(peer_verdicts(exporter, corpus)))
    sys.exit(f"Wrong or broken: {', '.join(faults)}" if faults else 0)


if __name__ == "__main__":
    main()
