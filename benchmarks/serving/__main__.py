"""Measures graphferry beside Triton, MLServer, plain FastAPI and bare ONNX Runtime. It needs Linux and wrk.

python -m benchmarks.serving --write docs/performance.md
python -m benchmarks.serving --models mlp --servers graphferry triton --parts speed --rounds 2 --seconds 1

The parts:
  speed     Throughput (the slope of replies against time) and p50. Any failed request stops the run.
  precision Throughput in int8 and bfloat16 beside float32's, and beside bare OpenVINO's where the CPU has bfloat16.
  exporter  CPU time of our download, our fused graph and PyTorch's export, in stock ONNX Runtime on one thread.
            They take turns, and rounds are added until the ratios' standard error is under 0.7%.
  growth    Memory before and after many MLP requests in all three forms.
  turnover  The most that memory grows while stored models of 2 MB are served in turn under --memory-mb 128.

It exits with an error if one of the targets in targets.py is missed.
"""

from __future__ import annotations

import argparse
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx

from benchmarks.serving.bare import bare_runtime
from benchmarks.serving.entrants import BARE, ENTRANTS, OURS, Entrant
from benchmarks.serving.memory import await_idle_converter, footprint, measure_growth, measure_turnover
from benchmarks.serving.models import MIXED, REDUCED, TITLES, UNIFORM, Model, cached_model
from benchmarks.serving.precisions import measure_precisions
from benchmarks.serving.report import markdown, targets_report, write_page
from benchmarks.serving.results import Results, Row
from benchmarks.serving.servers import CORES, Server, converted_files, graphferry
from benchmarks.serving.speed import measure_files, measure_speed
from benchmarks.serving.targets import outcomes
from tests.support.service import succeeded

_SERVERS = [*dict.fromkeys(entrant.server.lower() for entrant in ENTRANTS), BARE]
_PARTS = ["speed", "precision", "exporter", "growth", "turnover"]


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("expected 1 or more")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks.serving", None, __doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, choices in (("servers", _SERVERS), ("models", list(TITLES)), ("parts", _PARTS)):
        parser.add_argument(
            f"--{name}", nargs="+", type=str.lower, choices=choices, default=choices, help="default: all"
        )
    parser.add_argument("--rounds", type=_positive, default=8, help="default: 8")
    parser.add_argument("--seconds", type=_positive, default=3, help="of each measurement under load; default: 3")
    parser.add_argument("--requests", type=_positive, default=100_000, help="in the growth part; default: 100000")
    parser.add_argument("--stored", type=_positive, default=200, help="models in the turnover part; default: 200")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="put the tables in this page, and a chart beside it")
    if not shutil.which("wrk"):
        parser.error("wrk makes the load, and is not installed. On Debian: apt-get install wrk")
    return parser.parse_args()


def _folder(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch))


def _files(ours: Server, folder: Path, models: list[Model]) -> dict[Model, tuple[Path, Path]]:
    ids = [succeeded(httpx.get(f"{ours.url}/models/{model.name}", trust_env=False))["id"] for model in models]
    return {model: converted_files(folder, model_id) for model, model_id in zip(models, ids, strict=True)}


def _measure(options: argparse.Namespace, results: Results, scratch: Path) -> None:
    models = [cached_model(name) for name in results.models if name in UNIFORM | MIXED]
    parts = set(options.parts)
    entrants = [each for each in ENTRANTS if each.server.lower() in options.servers and "speed" in parts]
    with ExitStack() as stack:
        bare, our_folder, ours = stack.enter_context(bare_runtime(CORES)), _folder(scratch), None
        if OURS in options.servers:
            ours = stack.enter_context(graphferry(models, our_folder))
        running: list[tuple[Entrant, Server]] = []
        for each in entrants:
            if ours and each.start is graphferry:
                running.append((each, ours))
            elif served := [model for model in models if model.name in each.models]:
                running.append((each, stack.enter_context(each.start(served, _folder(scratch)))))
        if "speed" in parts:
            measure_speed(
                results, models, running, bare if BARE in options.servers else None, options.rounds, options.seconds
            )
        if ours and "exporter" in parts:
            uniform = [model for model in models if model.name in UNIFORM]
            measure_files(results, _files(ours, our_folder, uniform), bare, options.rounds, options.seconds)
        if ours:
            await_idle_converter(ours.pid)
        results.memory = {
            Row(each.server, each.setting): footprint(server.pid) for each, server in running if "mlp" in each.models
        }
        if ours and "growth" in parts and models[0].name == "mlp":
            results.growth = measure_growth(ours, models[0], options.requests)


def main() -> None:
    options = _arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that the servers are stopped too
    results = Results([name for name in TITLES if name in options.models])
    with tempfile.TemporaryDirectory() as scratch:
        if set(options.parts) - {"precision", "turnover"} and set(results.models) & {*UNIFORM, *MIXED}:
            _measure(options, results, Path(scratch))
        if "precision" in options.parts and OURS in options.servers:
            reduced = [cached_model(name) for name in REDUCED if name in results.models]
            measure_precisions(results, reduced, _folder(Path(scratch)), options.rounds, options.seconds)
        if "turnover" in options.parts and OURS in options.servers:
            results.turnover = measure_turnover(options.stored, _folder(Path(scratch)))
    judged = list(outcomes(results))
    text = markdown(results, judged, options.rounds, options.seconds)
    write_page(options.write, results, text)
    print(f"\n{targets_report(results, judged)}")
    sys.exit("A target was missed." if any(outcome.verdict == "MISSED" for outcome in judged) else 0)


if __name__ == "__main__":
    main()
