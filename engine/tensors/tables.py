"""Reads a CSV or TSV file of numbers as the rows of one tensor."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from engine.errors import Code, GraphferryError, excerpt
from engine.tensors.json_in import decode_text
from engine.tensors.ports import invalid_input

_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf(?:inity)?)", re.IGNORECASE)
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_SEPARATOR_HINT = re.compile(r'\A"?sep=[\t;,]"?(?=[\r\n])')
"""A first line that some programs write for Excel."""
_HEAD_BYTES, _HEAD_ROWS = 1 << 16, 10


def is_table(content: bytes) -> bool:
    """Whether it is text with several cells, and one of its first lines is half numbers or more."""
    if content.startswith((b"[", b"{")):
        return False
    text = decode_text(content[:_HEAD_BYTES], "replace").strip()
    if text.startswith(("[", "{", "'")) or "\0" in text or re.fullmatch(r'"[^"]*"', text):
        return False
    try:
        rows = [cells for _, cells in islice(_rows(text), _HEAD_ROWS)]
    except csv.Error:
        return False
    return sum(map(len, rows)) > 1 and any(2 * sum(map(_is_number, row)) >= len(row) for row in rows)


def read_table(content: bytes, what: str) -> list[list[int | float]]:
    """A first line without numbers is a header. The columns are taken in order, whatever their names."""
    try:
        rows = list(_rows(decode_text(content, "replace")))
    except csv.Error as error:
        raise invalid_input(f"{what} is a CSV file that cannot be read: {error}.") from None
    while not any(rows[-1][1]):  # spreadsheets write the empty rows and columns that follow the data
        rows.pop()
    width = max(column for _, cells in rows for column, cell in enumerate(cells, 1) if cell)
    rows = [(line, cells[:width]) for line, cells in rows]
    first, start = rows[0][1], f"{what} is a CSV file"
    if not first[0] and len(first) > 1 and len(rows) > 1:
        raise invalid_input(f"{start} whose first column has no name, as an index has. Save it with index=False.")
    table = []
    for line, cells in rows if any(map(_is_number, first)) else rows[1:]:
        if len(cells) != len(first):
            raise invalid_input(f"{start} with {len(first)} columns, but line {line} has {len(cells)}.")
        table.append([_number(cell, start, line, column) for column, cell in enumerate(cells, 1)])
    is_counting = len(first) > 1 and first == [str(column) for column in range(len(first))]
    if is_counting and len(table) > 1:
        raise invalid_input(
            f"{start} whose first line counts its columns, as pandas' default header does. "
            "Save it with header=False or, if that line is data, write its 0 as 0.0."
        )
    return table


@contextmanager
def explaining_tables(contents: Iterable[bytes]) -> Iterator[None]:
    """Adds to an error about the inputs that they came from a table, which suits few models."""
    try:
        yield
    except GraphferryError as error:
        if error.code == Code.INVALID_INPUT and "CSV" not in error.detail and any(map(is_table, contents)):
            hint = (
                "A CSV or TSV file gives one input of rank 2, with a row for each line. For others, use .npz or JSON."
            )
            raise invalid_input(f"{error.detail} {hint}") from None
        raise


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """The number and cells of each line that is not blank. Without another delimiter, spaces separate the cells."""
    lines = _SEPARATOR_HINT.sub("", text).splitlines()
    first = re.sub(r'"[^"]*"', "", next(filter(str.strip, lines), ""))
    delimiter = next((each for each in "\t;," if each in first), None)
    if delimiter is None and not all(map(_is_number, first.split())):
        delimiter = ","  # the header of a single column
    for number, line in enumerate(lines, 1):
        if line.strip():
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if delimiter else line.split()
            yield number, [cell.strip().strip('"') for cell in cells]


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.replace(",", ".")))


def _number(cell: str, start: str, line: int, column: int) -> int | float:
    if _INTEGER.fullmatch(cell):
        return int(cell)
    if _NUMBER.fullmatch(cell) and (math.isfinite(value := float(cell)) or cell[-1].isalpha()):
        return value
    found = excerpt(cell) if cell else "nothing"
    raise invalid_input(
        f"{start} with {found} in line {line}, column {column}. Every cell needs a number, such as 1.5."
    )
