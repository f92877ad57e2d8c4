"""The project's targets, against what was measured. One whose figures were not measured is left out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median

from benchmarks.serving.entrants import BARE, FASTAPI, MLSERVER, OURS, TRITON, UNBATCHED
from benchmarks.serving.models import TITLES
from benchmarks.serving.results import DOWNLOAD, EXPORTER, SERVED, Results, Row, Series
from tests.support.protocols import NATIVE, V2_BINARY, V2_JSON

_Peer = Callable[[Row], bool]
_FORMS = (NATIVE, V2_JSON, V2_BINARY)
_MAX_MEGABYTES = 600
_MAX_GROWTH_MB = 10
_LEVEL = 0.02
"""Two sessions of the same graph differ by about this much, from where their weights lie in memory."""


@dataclass(frozen=True)
class Outcome:
    what: str
    value: float
    target: float | None
    """None for a ratio that is only shown."""
    at_least: bool
    rounds: tuple[float, float] | None = None
    """The lowest and highest ratio within one round."""
    margin: float = 0.0

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        lead = self.value - self.target if self.at_least else self.target - self.value
        return "level" if abs(lead) < self.margin else "met" if lead >= 0 else "MISSED"


def _ratio(
    series: Series, model: str, ours: Row, peer: _Peer, what: str, target: float | None, *, at_least: bool,
    margin: float = 0.0,
) -> Iterator[Outcome]:  # fmt: skip
    """Our median over the best median among the peer's rows."""
    theirs = [figures for (row, name), figures in series.items() if name == model and peer(row)]
    if theirs and (ours, model) in series:
        mine, best = series[ours, model], (max if at_least else min)(theirs, key=median)
        each = [a / b for a, b in zip(mine, best, strict=True)]
        title = f"{TITLES[model]}, {ours.form or ours.server}: {what}"
        yield Outcome(title, median(mine) / median(best), target, at_least, (min(each), max(each)), margin)


def _is(server: str, setting: str | None = None) -> _Peer:
    return lambda row: row.server == server and setting in (None, row.setting)


def _speed(results: Results) -> Iterator[Outcome]:
    def throughput(model: str, form: str, peer: _Peer, name: str, target: float | None = None) -> Iterator[Outcome]:
        what = f"throughput / {name}"
        return _ratio(results.throughput, model, Row(OURS, "", form), peer, what, target, at_least=True)

    def latency(model: str, form: str, peer: _Peer, name: str, target: float) -> Iterator[Outcome]:
        return _ratio(results.latency, model, Row(OURS, "", form), peer, f"p50 / {name}", target, at_least=False)

    for form in _FORMS:
        yield from throughput("mlp", form, _is(TRITON, UNBATCHED), "unbatched Triton's", 1.3)
        yield from throughput("mlp", form, _is(FASTAPI), "plain FastAPI's", 3)
        yield from latency("mlp", form, _is(TRITON), "Triton's best", 1)
    bare = "bare ONNX Runtime's"
    yield from throughput("minilm", V2_BINARY, _is(BARE), bare, 1.1)
    for form in _FORMS:
        yield from throughput("resnet", form, _is(BARE), bare, 0.95 if form == V2_BINARY else 0.8)
    for model in ("minilm", "resnet"):
        yield from latency(model, V2_BINARY, _is(BARE), bare, 1.25)
    for model in results.models:
        yield from throughput(model, V2_BINARY, _is(TRITON), "Triton's best")
        yield from throughput(model, V2_JSON, _is(MLSERVER), "MLServer's best")


def outcomes(results: Results) -> Iterator[Outcome]:
    yield from _speed(results)
    for model in results.models:
        for ours in (DOWNLOAD, SERVED):
            what = f"CPU time / that from {EXPORTER}"
            yield from _ratio(results.cpu, model, Row(ours), _is(EXPORTER), what, 1, at_least=False, margin=_LEVEL)
    if Row(OURS) in results.memory and len(results.models) == len(TITLES):
        held = results.memory[Row(OURS)].proportional
        yield Outcome("MB with the three models loaded", held, _MAX_MEGABYTES, at_least=False)
    if growth := results.growth:
        what = f"MB of growth over {growth.requests:,} requests"
        yield Outcome(what, growth.after - growth.before, _MAX_GROWTH_MB, at_least=False)
    if turnover := results.turnover:
        what = f"MB of growth with {turnover.models} models ({turnover.stored:.0f} MB) served in turn"
        yield Outcome(what, turnover.growth, turnover.budget, at_least=False)
