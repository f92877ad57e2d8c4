"""Picks the samples to calibrate on from the examples, and holds others out to measure the error."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import GraphferryError
from engine.precision.feeds import Feed
from engine.precision.original import RUN_TIMEOUT
from engine.tensors.compare import agree
from engine.torch_private import tree_leaves

_MAX_SAMPLES, _HELD_OUT_SHARE = 64, 4
_Item = TypeVar("_Item")


def split_samples(files: OnnxFiles, examples: Sequence[Feed]) -> tuple[list[Feed], list[Feed]]:
    """The samples to calibrate on, and the last quarter, which is held out. Copies and placeholders are left out."""
    distinct = {_digest(sample): sample for sample in _rows(files, examples) if _is_real(sample)}
    samples = spaced(list(distinct.values()), _MAX_SAMPLES)
    held_out = max(1, len(samples) // _HELD_OUT_SHARE)
    return samples[:-held_out], samples[-held_out:]


def spaced(items: Sequence[_Item], count: int) -> list[_Item]:
    """At most `count` of them, evenly spaced."""
    return [items[at] for at in np.linspace(0, len(items) - 1, min(count, len(items))).astype(int)]


def _rows(files: OnnxFiles, examples: Sequence[Feed]) -> Iterator[Feed]:
    """Each row alone if axis 0 is a batch axis, and else the whole examples."""
    batch = next((example for example in examples if _row_count(example) > 1), None)
    has_rows = batch is not None and _runs_by_row(Session(files), batch)
    for example in examples:
        count = _row_count(example) if has_rows else 0
        yield from [_sliced(example, row, row + 1) for row in range(count)] or [example]


def _row_count(example: Feed) -> int:
    counts = {len(each) if isinstance(each, np.ndarray) and each.ndim else 0 for each in example.values()}
    return counts.pop() if len(counts) == 1 else 0


def _sliced(example: Feed, start: int, end: int) -> Feed:
    return {name: array[start:end] for name, array in example.items()}


def _runs_by_row(session: Session, batch: Feed) -> bool:
    try:
        alone, pair = (session.run_within(RUN_TIMEOUT, _sliced(batch, start, 2)) for start in (1, 0))
    except GraphferryError:
        return False
    return _row_count(pair) == 2 and all(agree(row, alone[name]) for name, row in _sliced(pair, 1, 2).items())


def _arrays(sample: Feed) -> list[Any]:
    return [leaf for leaf in tree_leaves(sample) if isinstance(leaf, np.ndarray) and leaf.size and leaf.dtype != object]


def _is_real(sample: Feed) -> bool:
    arrays = _arrays(sample)
    return any(np.ptp(each.astype(float)) > 0 for each in arrays) and not any(np.isnan(each).any() for each in arrays)


def _digest(sample: Feed) -> bytes:
    return hashlib.sha256(b"".join(each.tobytes() for each in _arrays(sample))).digest()
