"""Puts a benchmark's results into a page of the manual."""

from __future__ import annotations

import platform
import re
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import psutil

from engine.resources import usable_cores


def command_line(description: str | None) -> ArgumentParser:
    """A parser with the flag `--write`, whose value is for `publish`."""
    parser = ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--write", type=Path, metavar="PAGE", help="put the results in this page")
    return parser


def figure(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def spread(ratios: Collection[float]) -> str:
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Empty if there are no rows."""
    body = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(head)} |", "|---" * len(head) + "|", *body]) if body else ""


def hardware() -> str:
    details = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    processor = re.findall(r"model name\s*: (.*)", details) or [platform.machine()]
    cores = "one core" if usable_cores() == 1 else f"{usable_cores()} cores"
    return f"{cores} of {processor[0]} with {psutil.virtual_memory().total / 2**30:.0f} GB"


def publish(text: str, page: Path | None, name: str = "results") -> None:
    """Prints the text, and puts it between the page's `<!-- name -->` and `<!-- end of name -->`."""
    print(text)
    if page:
        start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
        before, rest = page.read_text().split(start)
        page.write_text(f"{before}{start}\n{text}\n{end}{rest.split(end)[1]}")
