"""All output of the commands. It escapes control characters, so that text from a model cannot control the terminal."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from rich.console import Console, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

Styled = str | tuple[str, str]
"""Text, or text and its style."""
Progress = Callable[[str], None]
_UNWRAPPED = 1 << 16


def echo(*pieces: Styled, stderr: bool = False) -> None:
    _console(sys.stderr if stderr else sys.stdout).print(_text(*pieces), soft_wrap=True)


def remark(text: str) -> None:
    """Prints a dim note to standard error, but only on a terminal."""
    if sys.stderr.isatty():
        echo((text, "dim"), stderr=True)


def table(
    rows: Iterable[Sequence[Styled]], header: Sequence[str] = (), *, indent: int = 0, stderr: bool = False
) -> None:
    """On a narrow terminal, cells wrap. In a pipe, a row is always one line."""
    grid = Table(box=None, pad_edge=False, show_header=bool(header), header_style="dim")
    cells = [[_text(cell) for cell in row] for row in rows]
    for title in header or [""] * max(map(len, cells), default=0):
        grid.add_column(title, overflow="fold")
    for row in cells:
        grid.add_row(*row)
    console = _console(sys.stderr if stderr else sys.stdout)
    with console.capture() as captured:
        console.print(Padding(grid, (0, 0, 0, indent), expand=False))
    console.file.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))
    console.file.flush()


def print_json(content: Any) -> None:
    """`json.dumps` escapes everything but printable ASCII."""
    sys.stdout.write(json.dumps(content, indent=2 if sys.stdout.isatty() else None) + "\n")


@contextmanager
def progress(subject: str) -> Iterator[Progress]:
    """Shows a spinner with a status line, and erases it at the end. It prints nothing unless on a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    console, start, doing = _console(sys.stderr), time.monotonic(), ["starting"]
    spinner = Spinner("dots" if console.encoding.startswith("utf") else "line", style="cyan")

    def line() -> RenderableType:
        spinner.update(text=_text((subject, "bold"), f"  {doing[0]}  ", (f"{time.monotonic() - start:.0f} s", "dim")))
        return spinner

    with Live(console=console, get_renderable=line, transient=True, refresh_per_second=10, redirect_stdout=False):
        yield lambda what: doing.__setitem__(0, what)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _console(stream: TextIO) -> Console:
    return Console(file=stream, width=None if stream.isatty() else _UNWRAPPED, highlight=False)


def _text(*pieces: Styled) -> Text:
    pairs = ((piece, "") if isinstance(piece, str) else piece for piece in pieces)
    return Text.assemble(*((_escaped(text), style) for text, style in pairs))


def _escaped(text: str) -> str:
    """Escapes control characters, and characters that the terminal's encoding lacks."""
    if not text.isprintable():
        text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
