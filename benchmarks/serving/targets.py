"""The project's targets, against what was measured. One whose figures were not measured is left out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median

from benchmarks.serving.entrants import BARE, BARE_OPENVINO, FASTAPI, MLSERVER, OURS, TRITON, UNBATCHED
from benchmarks.serving.models import REDUCED, SENTENCES, TITLES, UNIFORM
from benchmarks.serving.results import DOWNLOAD, EXPORTER, SERVED, Results, Row, Series
from engine.backends.onnxruntime.optimised_cache import cpu_features
from tests.support.grpc_requests import GRPC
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
    margin: float = 0.0, peer_model: str | None = None,
) -> Iterator[Outcome]:  # fmt: skip
    """Our median over the best median among the peer's rows."""
    theirs = [figures for (row, name), figures in series.items() if name == (peer_model or model) and peer(row)]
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
    for model in SENTENCES:
        yield from throughput(model, V2_BINARY, _is(OURS, UNBATCHED), "our own unbatched", 1.5)
        yield from throughput(model, V2_BINARY, _is(TRITON), "Triton's best", 1.5)
        yield from latency(model, V2_BINARY, _is(TRITON), "Triton's best", 1)
    for form in _FORMS:
        yield from throughput("ranker", form, _is(TRITON), "Triton's best", 1.8)
        ours, what = Row(OURS, "", form), "throughput / the MLP's"
        yield from _ratio(results.throughput, "ranker", ours, ours.__eq__, what, 0.7, at_least=True, peer_model="mlp")
    for model in ("minilm", "resnet"):
        yield from throughput(model, GRPC, Row(OURS, "", V2_BINARY).__eq__, "our HTTP binary", 0.9)
    for model in results.models:
        yield from throughput(model, V2_BINARY, _is(TRITON), "Triton's best")
        yield from throughput(model, V2_BINARY, _is(OURS, UNBATCHED), "our own unbatched")
        yield from throughput(model, GRPC, lambda row: (row.server, row.form) == (TRITON, GRPC), "Triton's gRPC")
        yield from throughput(model, V2_JSON, _is(MLSERVER), "MLServer's best")


def _precisions(results: Results) -> Iterator[Outcome]:
    def ratio(model: str, precision: str, peer: _Peer, name: str, target: float | None) -> Iterator[Outcome]:
        ours = Row(OURS, precision, V2_BINARY)
        return _ratio(results.precision, model, ours, peer, f"{precision} / {name}", target, at_least=True)

    has_vnni = any("vnni" in flag for flag in cpu_features() or ())
    for model in REDUCED:
        yield from ratio(model, "int8", _is(OURS, "float32"), "float32", None)
        yield from ratio(model, "bfloat16", _is(OURS, "float32"), "float32", 1.7)
        yield from ratio(model, "bfloat16", _is(BARE_OPENVINO), "bare OpenVINO's", 0.9)
    if has_vnni:
        yield from ratio("resnet50", "int8", _is(OURS, "float32"), "float32", 2.5)


def outcomes(results: Results) -> Iterator[Outcome]:
    yield from _speed(results)
    yield from _precisions(results)
    for model in results.models:
        for ours in (DOWNLOAD, SERVED):
            what = f"CPU time / that from {EXPORTER}"
            yield from _ratio(results.cpu, model, Row(ours), _is(EXPORTER), what, 1, at_least=False, margin=_LEVEL)
    if Row(OURS) in results.memory and UNIFORM.keys() <= set(results.models):
        held = results.memory[Row(OURS)].proportional
        yield Outcome("MB with every model loaded", held, _MAX_MEGABYTES, at_least=False)
    if growth := results.growth:
        what = f"MB of growth over {growth.requests:,} requests"
        yield Outcome(what, growth.after - growth.before, _MAX_GROWTH_MB, at_least=False)
    if turnover := results.turnover:
        what = f"MB of growth with {turnover.models} models ({turnover.stored:.0f} MB) served in turn"
        yield Outcome(what, turnover.growth, turnover.budget, at_least=False)
