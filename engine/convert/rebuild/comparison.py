"""Compares a rebuilt graph with the one that it would replace. Runs in a converter process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.convert.rebuild.attempt import Comparison
from engine.errors import GraphferryError
from engine.graph.converted import Converted
from engine.precision.error import Error, Results, measure
from engine.precision.feeds import Feed, example_feeds, synthetic_feeds, variations
from engine.tensors.ports import TensorSpec

_ROUNDING = 1e-5
"""The relative error within which two builds agree."""
_WRONG_FACTOR = 3
"""An earlier float16 or int8 graph is wrong if its error is this many times both its reported one and the new one."""
_TIMEOUT_SECONDS = 60
_SMALL_BYTES, _VARIATIONS_IF_SMALL, _VARIATIONS = 1 << 20, 256, 8


def compare(
    earlier: OnnxFiles, reported: float, new: Converted, examples: Sequence[bytes], exact: Callable[[], Converted]
) -> Comparison:
    """`reported` is the relative error that the earlier build reported. `exact` converts without reducing precision."""
    assert new.onnx is not None
    if earlier.graph == new.onnx.graph and not earlier.weights:
        return Comparison(True, "its graph is the same")
    try:
        old_session = Session(earlier)
    except GraphferryError:
        return Comparison(True, "the earlier graph no longer loads")
    is_reduced = new.description.get("precision") in ("int8", "float16")
    session = Session(new.onnx)
    runs = [(feed, ours) for feed in _feeds(new, examples, is_reduced) if (ours := _run(session, feed))]
    shared = [(feed, ours, theirs) for feed, ours in runs if (theirs := _run(old_session, feed))]
    if not shared:
        return Comparison(not is_reduced, "no input was found that both builds take, and the new one is verified")
    first, again = shared[0][1], _run(session, shared[0][0])
    deterministic = [name for name in again if name in shared[0][2] and _agree(measure([first], [{name: again[name]}]))]
    feeds, got, old = [run[0] for run in shared], [run[1] for run in shared], [run[2] for run in shared]
    difference = _error(old, got, deterministic) | _error(got, old, deterministic)
    if _agree(difference):
        return Comparison(True, f"both builds agree on {len(feeds)} inputs")
    if not is_reduced:
        return Comparison(True, f"the earlier build is wrong: against the verified one, {difference}")
    files = exact().onnx
    assert files is not None
    reference = Session(files)
    expected = [_run(reference, feed) for feed in feeds]
    old_error, new_error = _error(old, expected, deterministic), _error(got, expected, deterministic)
    if old_error.severity > _WRONG_FACTOR * max(new_error.severity, reported, _min_significant_error(expected)):
        return Comparison(True, f"the earlier build is wrong: against the original, {old_error}")
    return Comparison(False, f"a new build would answer differently, and the earlier one is not wrong: {difference}")


def _feeds(new: Converted, examples: Sequence[bytes], is_reduced: bool) -> list[Feed]:
    assert new.onnx is not None
    ports = [TensorSpec.from_json(entry) for entry in new.description["inputs"]]
    feeds: list[Feed] = []
    with suppress(GraphferryError):  # a PyTorch file's examples need not fit the graph's inputs
        feeds += example_feeds(ports, examples, None)
    with suppress(GraphferryError):
        feeds += synthetic_feeds(ports)
    size = len(new.onnx.graph) + sum(getattr(value, "nbytes", 0) for feed in feeds for value in feed.values())
    count = _VARIATIONS_IF_SMALL if is_reduced and size < _SMALL_BYTES and not new.onnx.weights else _VARIATIONS
    return [*feeds, *variations(feeds, count)] if feeds else []


def _run(session: Session, feed: Feed) -> Results:
    """Empty if the graph rejects the input."""
    try:
        return session.run_within(_TIMEOUT_SECONDS, feed)
    except GraphferryError:
        return {}


def _error(got: Sequence[Results], expected: Sequence[Results], names: Sequence[str]) -> Error:
    pairs = zip(got, expected, strict=True)
    return measure(
        got, [{name: theirs[name] for name in names if name in ours and name in theirs} for ours, theirs in pairs]
    )


def _min_significant_error(runs: Sequence[Results]) -> float:
    """The smallest error that cannot be chance, such as one label that changes near a tie."""
    return 0.5 / len(runs)


def _agree(error: Error) -> bool:
    return error.relative <= _ROUNDING and not error.mismatched and not error.overflows
