"""Makes a model's stages from a trial run, and checks that they give each request its lone answer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from engine.backends.onnxruntime.optimised_cache import load_from_cache
from engine.backends.onnxruntime.ragged_session import Stage, StagedGraph, Values
from engine.backends.onnxruntime.session import Session
from engine.errors import GraphferryError
from engine.graph.builder import RANDOM_OPS
from engine.optimise.ragged.stages import cut, is_mostly_linear, nested
from engine.optimise.samples import Sample, Sampler
from engine.tensors.compare import agree
from engine.tensors.ports import TensorSpec

_RULED_OUT = RANDOM_OPS | {"Dropout", "Loop", "Scan"}
"""ONNX Runtime has removed every Dropout that is not random. A loop's time does not follow from its input's size."""
_TEXT, _AUDIO = ((2, 0), (1, 3), (3, 24), (1, 16), (2, 28)), ((2, -3968), (1, -1568), (1, -7968))
"""Arguments of `Sampler.draw`: 32 tokens or fewer, and else thousands of samples, which strided convolutions need."""
_TRIAL_REQUESTS = 3


def ragged_stages(
    model: onnx.ModelProto, inputs: Sequence[TensorSpec], folder: int, *, batchable: bool
) -> list[Stage] | None:
    """`model` is the optimised cache's graph, and `folder` a descriptor of the cache. None if it gains nothing."""
    if not _is_candidate(model.graph, inputs, batchable):
        return None
    if len(runs := _lone_runs(model, inputs, folder)) < 2 or not (stages := cut(model, runs)):
        return None
    together = StagedGraph(stages, folder).run([{spec.name: run[spec.name] for spec in inputs} for run in runs])
    is_same = together and all(
        agree(got[output.name], alone[output.name])
        for got, alone in zip(together, runs, strict=True)
        for output in model.graph.output
    )
    return stages if is_same else None


def _is_candidate(graph: onnx.GraphProto, inputs: Sequence[TensorSpec], batchable: bool) -> bool:
    """Requests that can differ only along a batch axis need no stages, since they are concatenated."""
    return (
        all(spec.kind == "tensor" and not spec.optional and spec.role != "state" for spec in inputs)
        and any(_free_axes(spec, int(batchable)) for spec in inputs)
        and all(output.type.HasField("tensor_type") for output in graph.output)
        and not any(inner.op_type in _RULED_OUT for node in graph.node for inner in nested(node))
        and is_mostly_linear(graph)
    )


def _free_axes(spec: TensorSpec, start: int) -> int:
    return sum(not isinstance(axis, int) for axis in (spec.shape or ())[start:])


def _lone_runs(model: onnx.ModelProto, inputs: Sequence[TensorSpec], folder: int) -> list[Values]:
    """Every tensor of the graph, for each of a few requests of different sizes that it accepts."""

    def configure(options: Any) -> None:
        options.add_session_config_entry("session.disable_prepacking", "1")  # it would take longer than these runs
        load_from_cache(options, folder)

    instrumented, known = onnx.ModelProto(), {"", *(output.name for output in model.graph.output)}
    instrumented.CopyFrom(model)
    names = (name for node in model.graph.node for name in node.output if name not in known)
    instrumented.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = Session(instrumented.SerializeToString(), threads=1, optimise=False, configure=configure)
    sampler, runs = Sampler(inputs, []), []
    may_be_audio = all(_free_axes(spec, 1) <= 1 for spec in inputs)
    for rows, shorter in _TEXT + (_AUDIO if may_be_audio else ()):
        for sample in _with_lengths(sampler.draw(rows, shorter), inputs):
            with suppress(GraphferryError):
                values = sample | session.run(sample)
                runs.append({name: value for name, value in values.items() if isinstance(value, np.ndarray)})
                break
        if len(runs) == _TRIAL_REQUESTS:
            break
    return runs


def _with_lengths(sample: Sample, inputs: Sequence[TensorSpec]) -> Iterator[Sample]:
    """The sample, and then a copy whose vectors of integers hold its longest free axis, as `lengths` must."""
    yield sample
    vectors = {name: array for name, array in sample.items() if array.ndim <= 1 and array.dtype.kind == "i"}
    axes = (pair for spec in inputs for pair in zip(spec.shape or (), sample[spec.name].shape, strict=True))
    if vectors and (sizes := [size for axis, size in axes if not isinstance(axis, int)]):
        yield sample | {name: np.full_like(array, max(sizes)) for name, array in vectors.items()}
