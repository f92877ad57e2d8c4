"""The results as Markdown, and as a chart."""

from __future__ import annotations

import platform
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import median

from benchmarks.pages import figure, hardware, publish, spread, table
from benchmarks.serving.entrants import BARE, OURS
from benchmarks.serving.environments import MLSERVER, TRITON_WHEEL, runtime_version
from benchmarks.serving.load import CONNECTIONS
from benchmarks.serving.models import MIXED, REDUCED, TITLES, UNIFORM
from benchmarks.serving.results import Results, Row, Series
from benchmarks.serving.servers import CORES
from benchmarks.serving.targets import Outcome
from engine.backends.openvino.machine import this_machine

_COLOURS = {OURS: "#1f6fb2", BARE: "#d0d0d0"}
_PEER_COLOUR = "#8a8a8a"


def _part(series: Series, models: Collection[str]) -> tuple[list[Row], list[str]]:
    """The rows that were measured on these models, and the models that were."""
    found = [(row, model) for row, model in series if model in models]
    return list(dict.fromkeys(row for row, _ in found)), list(dict.fromkeys(model for _, model in found))


def _medians(title: str, series: Series, wanted: Collection[str]) -> str:
    rows, models = _part(series, wanted)
    cells = {key: figure(median(figures)) for key, figures in series.items()}
    body = ([str(row), *(cells.get((row, model), "") for model in models)] for row in rows)
    return table([title, *(TITLES[model] for model in models)], body)


def _target(outcome: Outcome) -> list[str]:
    value = f"{outcome.value:.2f}" if outcome.rounds else f"{outcome.value:.1f}"
    wanted = "" if outcome.target is None else f"{'≥' if outcome.at_least else '≤'} {outcome.target:g}"
    return [outcome.what, value, spread(outcome.rounds) if outcome.rounds else "", wanted, outcome.verdict]


def targets_report(results: Results, outcomes: Sequence[Outcome]) -> str:
    """For the terminal: the project's own targets are no part of the manual."""
    judged = (_target(outcome) for outcome in outcomes if outcome.target is not None)
    parts = [
        _medians("CPU time on one thread, ms", results.cpu, UNIFORM),
        table(["target", "measured", "range of the rounds", "wanted", ""], judged),
    ]
    return "\n\n".join(filter(None, parts))


def markdown(results: Results, outcomes: Sequence[Outcome], rounds: int, seconds: int) -> str:
    setting = (
        f"Medians of {rounds} rounds of {seconds} s, on {hardware()} and no GPU in use. "
        f"Python {platform.python_version()},\n"
        f"ONNX Runtime {runtime_version()}, `{TRITON_WHEEL}` and `{MLSERVER}`."
    )
    memory = ([str(row), *map(figure, sizes)] for row, sizes in results.memory.items())
    ratios = (_target(outcome)[:3] for outcome in outcomes if outcome.target is None)
    obstacle = this_machine().obstacle
    loaded = f"requests/s at {CONNECTIONS} connections"
    parts = [
        setting,
        table(["graphferry against each peer's best setting, or itself", "ratio", "range of the rounds"], ratios),
        *(_medians(loaded, results.throughput, models) for models in (UNIFORM, MIXED)),
        *(_medians("p50 of one connection, ms", results.latency, models) for models in (UNIFORM, MIXED)),
        _medians(loaded, results.precision, REDUCED),
        f"bfloat16's speed is unmeasured, since {obstacle}." if results.precision and obstacle else "",
        table(["memory after the rounds, MB", "proportional", "sum of resident"], memory),
    ]
    return "\n\n".join(filter(None, parts))


def _draw(results: Results, path: Path) -> None:
    import matplotlib  # noqa: PLC0415  (slow to import, and most runs draw nothing)
    from matplotlib.figure import Figure  # noqa: PLC0415

    rows, models = _part(results.throughput, UNIFORM)
    chart = Figure(figsize=(3 + 2.6 * len(models), 1.1 + 0.3 * len(rows)), layout="constrained")
    panels = chart.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for panel, model in zip(panels, models, strict=True):
        values = [median(results.throughput[row, model]) for row in rows]
        served = max((value for row, value in zip(rows, values, strict=True) if row.server != BARE), default=values[0])
        widths = [min(value, 1.25 * served) for value in values]  # with no HTTP, the MLP would dwarf the rest
        bars = panel.barh(list(map(str, rows)), widths, color=[_COLOURS.get(row.server, _PEER_COLOUR) for row in rows])
        labels = [figure(value) + " (cut)" * (value > width) for value, width in zip(values, widths, strict=True)]
        panel.bar_label(bars, labels, padding=3, fontsize=8)
        panel.set(title=TITLES[model], xticks=[], xlim=(0, 1.5 * max(widths)), ylim=(len(rows) - 0.4, -0.6))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    chart.suptitle(f"Requests a second at {CONNECTIONS} connections, on {CORES} cores")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "graphferry"}):
        chart.savefig(path, metadata={"Date": None})


def write_page(page: Path | None, results: Results, text: str) -> None:
    """Publishes the text, and puts the chart beside the page."""
    if page and any(model in UNIFORM for _, model in results.throughput):
        chart = page.with_suffix(".svg")
        _draw(results, chart)
        text = f"![Throughput of each server, as in the table below]({chart.name})\n\n{text}"
    publish(text, page)
