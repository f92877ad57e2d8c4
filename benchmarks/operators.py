"""Scores the service, and PyTorch's two routes, on samples from PyTorch's operator database.

    python -m benchmarks.operators [--dtypes float32 int64 ...] [--draw WORD] [--no-peers] [--only REGEX] [--list]

A case passes if every set of inputs gives PyTorch's shapes, dtypes and values: for us, both over /infer and from the
download in stock ONNX Runtime. It is refused if there is an error instead, and wrong if there is neither.
The second pass has the values and sizes of `benchmarks.extremes`.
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

import httpx
import torch

from benchmarks.extremes import extreme_cases
from benchmarks.opinfo import Case, cases
from benchmarks.peers import deprecated_exporter, ts2ep_exporter
from engine.backends.onnxruntime.session import ort  # type: ignore[attr-defined]
from engine.tensors.dtypes import Array
from tests.support.service import Service, decode, npz, serving

VERDICTS = PASS, REFUSED, WRONG, BROKEN = "pass", "refused", "wrong", "broken"
Exporter = Callable[[bytes, Sequence[torch.Tensor]], bytes]


def run_stock(model: bytes, inputs: Sequence[Array]) -> list[Array]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return list(session.run(None, {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}))


def judge_service(service: Service, case: Case) -> tuple[str, str]:
    """The verdict, and its cause."""

    def failure(label: str, reply: httpx.Response) -> tuple[str, str]:
        return BROKEN if reply.is_server_error else REFUSED, f"{label}: {reply.json()['detail']}"

    example = case.runs[0].inputs
    reply = service.convert(case.file, npz(example), signature=[{"shape": array.shape} for array in example])
    if reply.is_error:
        return failure("converting", reply)
    model, verdict = reply.json(), (PASS, "")
    reduced = any(warning["code"] == "precision_reduced" for warning in model["warnings"])
    download = service.client.get(f"/models/{model['id']}/onnx").content
    for run in case.runs:
        if (reply := service.infer(model, run.inputs)).is_error:
            verdict = max(verdict, failure(run.label, reply), key=lambda found: VERDICTS.index(found[0]))
            continue
        served = [decode(tensor) for tensor in reply.json()["outputs"].values()]
        if not (run.accepts(served, reduced) and run.accepts(run_stock(download, run.inputs), reduced)):
            return WRONG, run.label
    return verdict


def judge_peer(exporter: Exporter, case: Case) -> str:
    try:
        model = exporter(case.file, [torch.tensor(array) for array in case.runs[0].inputs])
        return PASS if all(run.accepts(run_stock(model, run.inputs)) for run in case.runs) else WRONG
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
    parser.add_argument("--only", default="", help="a regular expression for the operators' names")
    parser.add_argument("--list", action="store_true", help="name each case that does not pass, with the cause")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    faults = []
    print(f"| dtype | route | cases | {' | '.join(VERDICTS)} | share |\n" + "|---" * 8 + "|", flush=True)
    for dtype in options.dtypes:
        corpus = list(cases(getattr(torch, dtype), 2 if dtype == "float32" else 1, options.draw, options.only))
        passes = {"graphferry": corpus, "graphferry, extremes": list(extreme_cases(corpus))}
        with serving() as service, ThreadPoolExecutor(2) as threads:
            for route, chosen in ((route, chosen) for route, chosen in passes.items() if chosen):
                verdicts = list(threads.map(partial(judge_service, service), chosen))
                report(dtype, route, [verdict for verdict, _ in verdicts])
                for case, (verdict, cause) in zip(chosen, verdicts, strict=True):
                    faults += [f"{dtype} {case.name}"] if verdict in (WRONG, BROKEN) else []
                    if options.list and verdict != PASS:
                        print(f"{verdict} {dtype} {case.name}: {cause}", flush=True)
        for exporter in (deprecated_exporter, ts2ep_exporter) if dtype == "float32" and not options.no_peers else ():
            report(dtype, exporter.__name__, list(peer_verdicts(exporter, corpus)))
    sys.exit(f"Wrong or broken: {', '.join(faults)}" if faults else 0)


if __name__ == "__main__":
    main()
