"""Makes one attempt to rebuild a stored model, and compares the new graph with the one that it would replace.

This runs in a converter. engine/registry/rebuilder.py chooses the attempts.
"""

from __future__ import annotations

import math
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir
import orjson

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.convert.formats.unpack import ModelFile
from engine.convert.pipeline import convert_unpacked
from engine.convert.rebuild.attempt import REFUTES, BuildComparison, RebuildAttempt, earlier_file
from engine.errors import Code, GraphferryError
from engine.graph.converted import Converted
from engine.options import Options
from engine.precision.error import Error, Results, measure
from engine.precision.feeds import Feed, example_inputs, synthetic_inputs, variations
from engine.store.folder import DESCRIPTION_FILE, ONNX_FILE, WEIGHTS_FILE, ModelFolder
from engine.tensors.ports import TensorSpec
from engine.verify.probes.budget import work_limit
from engine.verify.report import MismatchError

_EXAMPLE_ERRORS = (Code.BAD_REQUEST, Code.INVALID_INPUT, Code.MODEL_FAILED)
_RECOMPUTED_FIELDS = ("runtime", "revision", "cuda", "batching", "state_plan")
_ROUNDING = 1e-5
"""The relative error within which two builds agree."""
_WRONG_FACTOR = 3
"""An earlier float16 or int8 graph is wrong if its error is this many times both its reported one and the new one."""
_TIMEOUT_SECONDS = 60
_SMALL_BYTES, _VARIATIONS_IF_SMALL, _VARIATIONS = 1 << 20, 256, 8


def rebuild(
    attempt: RebuildAttempt, folder: ModelFolder, model: ModelFile, options: Options, examples: Sequence[bytes]
) -> Converted:
    """`model` is the source, or the earlier graph if the attempt is to correct that."""
    if attempt.method == "pytorch":
        converted = convert_unpacked(model, replace(options, runtime="torch"), examples)
        detail = f"PyTorch runs this model, since its ONNX graph gave wrong answers. {attempt.cause}"
        converted.description["warnings"].append({"code": "not_converted", "detail": detail})
        return converted
    context = copy_context()
    if attempt.exhaustive:
        context.run(work_limit.set, math.inf)
    try:
        if attempt.method == "correct":
            return context.run(_corrected, folder, model, examples, attempt.cause)
        return context.run(convert_unpacked, model, options, examples)
    except GraphferryError as error:
        if any(_refutes(mismatch, folder) for mismatch in _mismatches(error)):
            error.extra[REFUTES] = True
        raise


def compare_with_earlier(
    converted: Converted, folder: ModelFolder, model: ModelFile, options: Options, examples: Sequence[bytes]
) -> BuildComparison | None:
    """Returns None unless both builds have an ONNX graph."""
    if not converted.onnx or not earlier_file(folder, ONNX_FILE).exists():
        return None
    report = orjson.loads(earlier_file(folder, DESCRIPTION_FILE).read_bytes()).get("precision_error", {})
    reported = max(report.get("relative_error") or 0, (report.get("mismatched") or 0) / 2)
    exact = partial(convert_unpacked, model, replace(options, precision=None, runtime=None), examples)
    with _earlier_graph(folder) as earlier:
        return compare(earlier, reported, converted, examples, exact)


def _mismatches(error: BaseException | None) -> Iterator[MismatchError]:
    """Searches the chain of errors, since a mismatch may be re-raised as another, such as `shape_not_dynamic`."""
    while error:
        if isinstance(error, MismatchError):
            yield error
        error = error.__context__


def _refutes(mismatch: MismatchError, folder: ModelFolder) -> bool:
    with suppress(FileNotFoundError, GraphferryError), _earlier_graph(folder) as earlier:
        return mismatch.refutes(Session(earlier))
    return False


@contextmanager
def _earlier_graph(folder: ModelFolder) -> Iterator[OnnxFiles]:
    weights = earlier_file(folder, WEIGHTS_FILE)
    with weights.open("rb") if weights.exists() else nullcontext() as data:
        yield OnnxFiles(earlier_file(folder, ONNX_FILE).read_bytes(), data)


def _corrected(folder: ModelFolder, graph: ModelFile, examples: Sequence[bytes], cause: str) -> Converted:
    """Converts the earlier graph as an ONNX upload, which corrects its kernels and keeps its inputs and outputs."""
    try:
        converted = convert_unpacked(graph, Options(), examples)
    except GraphferryError as error:
        if not examples or error.code not in _EXAMPLE_ERRORS:  # the examples were written for the source
            raise
        converted = convert_unpacked(graph, Options(), ())
    assert converted.onnx is not None
    if _operators(converted.onnx.graph) == _operators(earlier_file(folder, ONNX_FILE).read_bytes()):
        raise GraphferryError(Code.INVALID_MODEL, "The earlier graph needs no correction.")
    earlier = orjson.loads(earlier_file(folder, DESCRIPTION_FILE).read_bytes())
    warnings = [warning for warning in earlier["warnings"] if warning["code"] != "nan_differs"]
    warnings += [warning for warning in converted.description["warnings"] if warning not in warnings]
    detail = (
        "This is an earlier conversion with ONNX Runtime's kernels corrected. It was not compared with the original "
        f"again, since that could not be rebuilt. {cause}"
    )
    runs = converted.description["verification"]["runs"]
    # So that an upload retries.
    verification = {"status": "partial", "runs": runs, "unfinished": True, "detail": detail}
    kept = {key: value for key, value in earlier.items() if key not in _RECOMPUTED_FIELDS}
    changed = {"graph": converted.description["graph"], "verification": verification, "warnings": warnings}
    return Converted(converted.onnx, kept | changed)


@contextmanager
def earlier_as_upload(folder: ModelFolder) -> Iterator[Path]:
    if not earlier_file(folder, WEIGHTS_FILE).exists():
        yield earlier_file(folder, ONNX_FILE)
        return
    with tempfile.NamedTemporaryFile() as bundle:
        with zipfile.ZipFile(bundle.name, "w", strict_timestamps=False) as archive:
            for name in (ONNX_FILE, WEIGHTS_FILE):
                archive.write(earlier_file(folder, name), name)
        yield Path(bundle.name)


def _operators(graph: bytes) -> Counter[str]:
    return Counter(node.op_type for node in ir.from_proto(onnx.load_model_from_string(graph)).graph.all_nodes())


def compare(
    earlier: OnnxFiles, reported: float, new: Converted, examples: Sequence[bytes], exact: Callable[[], Converted]
) -> BuildComparison:
    """`reported` is the relative error that the earlier build reported. `exact` converts without reducing precision."""
    assert new.onnx is not None
    if earlier.graph == new.onnx.graph and not earlier.weights:
        return BuildComparison(True, "its graph is the same")
    try:
        old_session = Session(earlier)
    except GraphferryError:
        return BuildComparison(True, "the earlier graph no longer loads")
    is_reduced = new.description.get("precision") in ("int8", "float16")
    session = Session(new.onnx)
    runs = [(feed, ours) for feed in _feeds(new, examples, is_reduced) if (ours := _run(session, feed))]
    shared = [(feed, ours, theirs) for feed, ours in runs if (theirs := _run(old_session, feed))]
    if not shared:
        return BuildComparison(not is_reduced, "no input was found that both builds take, and the new one is verified")
    first, again = shared[0][1], _run(session, shared[0][0])
    deterministic = [name for name in again if name in shared[0][2] and _agree(measure([first], [{name: again[name]}]))]
    feeds, got, old = [run[0] for run in shared], [run[1] for run in shared], [run[2] for run in shared]
    difference = _error(old, got, deterministic) | _error(got, old, deterministic)
    if _agree(difference):
        return BuildComparison(True, f"both builds agree on {len(feeds)} inputs")
    if not is_reduced:
        return BuildComparison(True, f"the earlier build is wrong: against the verified one, {difference}")
    files = exact().onnx
    assert files is not None
    reference = Session(files)
    expected = [_run(reference, feed) for feed in feeds]
    old_error, new_error = _error(old, expected, deterministic), _error(got, expected, deterministic)
    chance = 0.5 / len(expected)  # one label that changes near a tie
    if old_error.severity > _WRONG_FACTOR * max(new_error.severity, reported, chance):
        return BuildComparison(True, f"the earlier build is wrong: against the original, {old_error}")
    return BuildComparison(
        False, f"a new build would answer differently, and the earlier one is not wrong: {difference}"
    )


def _feeds(new: Converted, examples: Sequence[bytes], is_reduced: bool) -> list[Feed]:
    assert new.onnx is not None
    ports = [TensorSpec.from_json(entry) for entry in new.description["inputs"]]
    feeds: list[Feed] = []
    with suppress(GraphferryError):  # a PyTorch file's examples need not fit the graph's inputs
        feeds += example_inputs(ports, examples, None)
    with suppress(GraphferryError):
        feeds += synthetic_inputs(ports)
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


def _agree(error: Error) -> bool:
    return error.relative <= _ROUNDING and not error.mismatched and not error.overflows
