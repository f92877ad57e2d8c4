"""Prepares a model for OpenVINO, checks it there against the float32 graph, and measures its error in bfloat16."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.backends.openvino.layers import UnsuitedError
from engine.backends.openvino.machine import this_machine
from engine.backends.openvino.parts import PartitionedModel
from engine.backends.openvino.session import PartsSession
from engine.errors import GraphferryError, summarise
from engine.optimise.samples import Sampler
from engine.precision.editing import EditableModel
from engine.precision.error import Error, Results, measure
from engine.precision.feeds import Feed
from engine.precision.partition import NotPartitionedError, partition
from engine.process.forked import run_forked
from engine.sandbox.limits import current_settings
from engine.sandbox.threads import affordable_threads
from engine.tensors.ports import TensorSpec

_FLOAT32_ERROR = 1e-3
"""In float32, a larger difference from ONNX Runtime is a fault of OpenVINO's, which bfloat16's rounding would hide."""
_ACCEPTED_ERROR = 0.1
_OTHER_SIZES = ((3, 1), (1, 6))
"""Rows, and how much shorter the other free axes are."""
_TIMEOUT, _RUN_TIMEOUT = 180, 60.0

Run = tuple[Feed, Results]


class Checked(NamedTuple):
    file: bytes
    error: Error


def for_openvino(
    files: OnnxFiles, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], runs: Sequence[Run]
) -> Checked | str:
    """The model's parts and their error on `runs`, or the reason why it must stay on ONNX Runtime."""
    if files.weights:
        return "its weights exceed 2 GB"
    if other := next((port for port in (*inputs, *outputs) if port.kind != "tensor" or port.optional), None):
        return f"{other.name!r} is optional, a list or a map"
    if len(runs[0][1]) < len(outputs):
        return "its results are random, so OpenVINO's could not be checked"
    try:
        model = partition(EditableModel(files).model)
        # Forked, so that a crash loses only the speed, and OpenVINO's threads do not stay in the converter.
        error = run_forked(partial(_check, model, runs, _at_other_sizes(files, inputs)), _TIMEOUT)
    except NotPartitionedError as reason:
        return str(reason)
    except Exception as failure:  # OpenVINO raises RuntimeError for every cause
        return f"it fails on OpenVINO ({summarise(failure)})"
    return error if isinstance(error, str) else Checked(model.to_bytes(str(this_machine())), error)


def _at_other_sizes(files: OnnxFiles, inputs: Sequence[TensorSpec]) -> list[Run]:
    session, sampler = Session(files), Sampler(inputs, [])
    runs: list[Run] = []
    for rows, shorter in _OTHER_SIZES:
        with suppress(GraphferryError):
            runs.append((feed := sampler.draw(rows, shorter), session.run_within(_RUN_TIMEOUT, feed)))
    return runs


def _check(model: PartitionedModel, runs: Sequence[Run], at_other_sizes: Sequence[Run]) -> Error | str:
    exact = _error(model, "f32", [*runs, *at_other_sizes])
    if exact and exact.severity > _FLOAT32_ERROR:
        return f"OpenVINO computes it differently even in float32, where {exact}"
    if (error := _error(model, "bf16", runs) or _error(model, "bf16", at_other_sizes)) is None:
        return "every input gives NaN, an infinity or an empty tensor, so OpenVINO's results could not be checked"
    return error if error.severity <= _ACCEPTED_ERROR else f"in bfloat16 {error}"


def _error(model: PartitionedModel, precision: str, runs: Sequence[Run]) -> Error | None:
    """Leaves out the inputs that a worker would give to the float32 graph. None if that is all of them."""
    session = PartsSession(model, affordable_threads(current_settings.get()), precision)
    got, expected = [], []
    for feed, results in runs:
        with suppress(UnsuitedError):
            got.append(session.run(feed))
            expected.append(results)
    return measure(got, expected) if got else None
