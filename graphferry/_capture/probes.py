"""Compares a captured module with the eager one, on the examples and at other sizes and values."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphferry._capture.calls import Call, results
from graphferry._capture.tracing import HOLDS_ONLY
from graphferry.errors import InvalidInputError

Axes = set[tuple[int, int]]
"""Each is a tensor's position in the call, and one of its axes."""
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 3e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_MAX_AXIS_GROUPS = 24
_MAX_GROWTH = 64
_OTHER_SIZES = "other sizes"


class MismatchError(Exception):
    pass


def compare(
    eager: Callable[[Call], Any],
    captured: Callable[[Call], Any],
    examples: Sequence[Call],
    *,
    fixed: Axes,
    vary_values: bool,
) -> list[str]:
    """Both get the same calls in the same order, so that any state stays alike.

    The captured module may refuse other sizes, which the conversion then refuses too. Returns the trace's reasons for
    refusing those that the eager module takes. To refuse other values is a mismatch.
    """
    first, steps = examples[0], _Steps()
    for name, call in [*(("the example", call) for call in examples), ("a second call", first)]:
        with steps:
            expected = _seeded(eager, call)
        _check(f"{name} ({call})", _seeded(captured, call), expected)

    def answer(call: Call) -> list[Any] | None:
        with suppress(InvalidInputError), _Steps(limit=20 * steps.count + 1000):
            return _seeded(eager, call)
        return None

    refused: list[tuple[str, Call, str]] = []
    sized = ((_OTHER_SIZES, call) for call in _other_sizes(first, fixed))
    for name, call in chain(sized, _other_values(first) if vary_values else ()):
        try:
            got = _seeded(captured, call)
        except Exception as error:
            refused.append((name, call, summarise(error)))
            continue
        if (wanted := answer(call)) is not None:
            _check(f"{name} ({call})", got, wanted)
    limits = []
    for name, call, reason in refused:
        if name != _OTHER_SIZES and answer(call) is not None:
            raise MismatchError(f"it refuses {name}. {reason}")
        if name == _OTHER_SIZES and HOLDS_ONLY in reason and reason not in limits and answer(call) is not None:
            limits.append(reason)
    return limits


def summarise(error: Exception) -> str:
    """On one line, without TorchScript's traceback."""
    text = str(error).strip()
    if "Traceback of TorchScript" in text:
        text = re.split(r"\b[\w.]*(?:Error|Exception): ", text)[-1]
    if place := re.search(r'File "(?:.*/)?(.*)", line (\d+)', text):
        text = f"{text[: place.start()].rstrip().rstrip(':')} at {place[1]}:{place[2]}"
    return " ".join(text.split()).rstrip(".")[:400] or type(error).__name__


class _Steps(TorchFunctionMode):
    """Counts PyTorch's calls, and ends a loop that a probe's values would never let end."""

    def __init__(self, limit: float = math.inf) -> None:
        super().__init__()
        self.count, self._limit = 0, limit

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self.count += 1
        if self.count > self._limit:
            raise RuntimeError("it does not end")
        return func(*args, **(kwargs or {}))


def _seeded(run: Callable[[Call], Any], call: Call) -> list[Any]:
    torch.default_generator.manual_seed(0)
    return [value.detach().clone() if isinstance(value, Tensor) else value for _, value in results(run(call))]


def _check(probe: str, got: Any, expected: list[Any]) -> None:
    if len(got) != len(expected):
        raise MismatchError(f"on {probe}, it has {len(got)} results where the module has {len(expected)}")
    for ours, theirs in zip(got, expected, strict=True):
        if difference := _difference(ours, theirs):
            raise MismatchError(f"on {probe}, it gives {difference[0]} where the module gives {difference[1]}")


def _difference(got: Any, expected: Any) -> tuple[Any, Any] | None:
    if not isinstance(got, Tensor):
        return None if got == expected else (got, expected)
    expected = expected if isinstance(expected, Tensor) else torch.tensor(expected, dtype=got.dtype)
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype} {list(got.shape)}", f"{expected.dtype} {list(expected.shape)}"
    if got.is_quantized:
        got, expected = got.dequantize(), expected.dequantize()
    tolerance, finite = _TOLERANCES.get(got.dtype, 0), expected[expected.isfinite()]
    scale = float(finite.double().abs().mean()) if tolerance and finite.numel() else 0
    wrong = ~torch.isclose(got, expected, tolerance, tolerance / 10 * scale, equal_nan=True)
    return (f"{got[wrong][0].item():.7g}", f"{expected[wrong][0].item():.7g}") if wrong.any() else None


def _other_sizes(call: Call, fixed: Axes) -> Iterator[Call]:
    """Changes the axes that have the same size together, then those that also have the same index, then each alone."""
    tensors = call.tensors
    sizes = {(i, axis): size for i, tensor in enumerate(tensors) for axis, size in enumerate(tensor.shape)}
    groups: dict[tuple[int, ...], list[tuple[int, int]]] = defaultdict(list)
    for depth in (1, 2, 3):
        for (position, axis), size in sizes.items():
            if size and (position, axis) not in fixed:
                groups[(size, axis, position)[:depth]].append((position, axis))
    for group in islice(dict.fromkeys(map(tuple, groups.values())), _MAX_AXIS_GROUPS):
        size = sizes[group[0]]
        # With 1 beside a larger size in another input, the trace would broadcast where the conversion refuses.
        least = 1 if len(groups[size, group[0][1]]) <= len(group) else 2
        for new in sorted({least, max(size // 2, least), size + 1, size + min(2 * size, _MAX_GROWTH)} - {size}):
            resized = list(tensors)
            for position, axis in group:
                resized[position] = resized[position].index_select(axis, torch.arange(new) % size)
            yield call.with_tensors(resized)


def _other_values(call: Call) -> Iterator[tuple[str, Call]]:
    random = torch.Generator().manual_seed(0)

    def fresh(tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=random).to(tensor.dtype)

    def other_integers(tensor: Tensor) -> Tensor:
        """A mask gets padding at the end, and ids and lengths stay in their range."""
        if tensor.ndim == 0 or not tensor.numel():
            return ~tensor if tensor.dtype == torch.bool else (tensor - 1).abs()
        low, high = int(tensor.min()), int(tensor.max())
        if (low, high) in ((0, 1), (1, 1)):
            return tensor * (torch.arange(tensor.shape[-1]) < tensor.shape[-1] / 2)
        return torch.randint(low, max(high, low + 1), tensor.shape, generator=random).to(tensor.dtype)

    floats: dict[str, Callable[[Tensor], Tensor]] = {
        "random values": fresh,
        "positive values": lambda tensor: fresh(tensor).abs(),
        "negative values": lambda tensor: -fresh(tensor).abs(),
        "large values": lambda tensor: 1000 * fresh(tensor),
        "small values": lambda tensor: fresh(tensor) / 1000,
    }
    for name, change in floats.items() if any(tensor.is_floating_point() for tensor in call.tensors) else ():
        yield name, call.with_tensors(change(t) if t.is_floating_point() else t for t in call.tensors)
    for position, tensor in enumerate(call.tensors):
        if not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized):
            changed = (other_integers(t) if i == position else t for i, t in enumerate(call.tensors))
            yield f"other values of {call.names[position]}", call.with_tensors(changed)
