"""Sums up a benchmark's rounds, as JSON and as a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from app.cli.bench.load import Round
from app.cli.reports import show_axes
from app.cli.terminal import Styled, count, echo, table

_PERCENTILES = (50, 90, 99)
_BUSY_CLIENT = 0.3
"""From this share of a core on, the client's own work shows in the figures."""


def summary(connections: int, rounds: Sequence[Round]) -> dict[str, Any]:
    """The rate is the median of the rounds, and the percentiles are of all their requests."""
    rates = [len(each.latencies) / each.seconds for each in rounds]
    latencies = 1000 * np.concatenate([each.latencies for each in rounds])
    client_cpu = sum(each.client_seconds for each in rounds) / sum(each.seconds for each in rounds)
    return {
        "connections": connections,
        "requests": len(latencies),
        "failed": sum(each.failed for each in rounds),
        "failure": next((each.failure.detail for each in rounds if each.failure), None),
        "requests_per_second": float(np.median(rates)),
        "rounds": rates,
        "latency_ms": {f"p{rank}": float(np.percentile(latencies, rank)) for rank in _PERCENTILES},
        "client_cpu": client_cpu,
        "client_limited": client_cpu >= _BUSY_CLIENT,
    }


def print_report(report: Mapping[str, Any]) -> None:
    first, *others = report["inputs"]
    shapes = ", ".join(name if shape is None else f"{name} {show_axes(shape)}" for name, shape in first.items())
    more = f", and {count(len(others), 'more example')} in turn" if others else ""
    echo((report["model"], "bold"), f"  {'synthetic ' if report['synthetic'] else ''}{shapes}{more}")
    results = report["results"]
    header = ["PRECISION", "ERROR", "CONNECTIONS", "REQUESTS/S", "RANGE", *(f"P{rank} MS" for rank in _PERCENTILES)]
    is_comparison = len(results) > 1
    rows = [row for result in results for row in _rows(result, results[0]["loads"] if is_comparison else None)]
    table(rows, [*header, "SPEED"] if is_comparison else header, indent=2)
    for result in results:
        for note in filter(None, (result["error"], result["precision_error"])):
            echo((f"{result['precision']}: ", "dim"), note["detail"])
        for load in (load for load in result["loads"] if load["failed"]):
            failed = f"{count(load['failed'], 'request')} failed on {count(load['connections'], 'connection')}"
            echo(("warning", "yellow"), f": In {result['precision']}, {failed}. {load['failure']}")
    if busy := [load["client_cpu"] for result in results for load in result["loads"] if load["client_limited"]]:
        detail = f"This client used up to {max(busy):.0%} of a core, so the server can do more than these figures show."
        echo(("warning", "yellow"), f": {detail}")
    if report["synthetic"]:
        echo(("hint", "cyan"), ": Speed and error depend on the inputs. Pass real ones with --example.")


def _rows(result: Mapping[str, Any], baseline: Sequence[Mapping[str, Any]] | None) -> list[list[Styled]]:
    if result["error"]:
        return [[result["precision"], ("refused", "red")]]
    rows: list[list[Styled]] = []
    for position, load in enumerate(result["loads"]):
        rate, spread = load["requests_per_second"], f"{_figure(min(load['rounds']))}-{_figure(max(load['rounds']))}"
        row: list[Styled] = [result["precision"], _error(result["precision_error"]), str(load["connections"])]
        row += [_figure(rate), (spread, "dim"), *map(_figure, load["latency_ms"].values())]
        rows.append([*row, f"{rate / baseline[position]['requests_per_second']:.2f}x"] if baseline else row)
    return rows


def _error(report: Mapping[str, Any] | None) -> str:
    if report is None:
        return "-"
    if report["relative_error"] is None:
        return "unknown"
    changed = f", {report['mismatched']:.1%} of labels" if report["mismatched"] else ""
    return f"{100 * report['relative_error']:.2g}%{changed}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
