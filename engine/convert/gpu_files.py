"""Writes what a GPU's worker needs of a build: probes to check the model with, and the corrections for CUDA."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import orjson

from engine.backends.base import SessionConfig
from engine.backends.onnxruntime.input_asserts import without_weights
from engine.backends.onnxruntime.optimised_cache import CACHED_GRAPH, cache_folder_name, load_from_cache
from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.backends.probes import MAX_INPUT_VALUES, Probe, Tolerance, probes_to_bytes, tensors
from engine.backends.pytorch.session import TorchSession
from engine.errors import GraphferryError
from engine.passes.corrections.cuda import CORRECTED_ON_CUDA, correct_for_cuda
from engine.process.forked import try_forked
from engine.store.folder import (
    CUDA_FILE,
    DESCRIPTION_FILE,
    ONNX_FILE,
    PROBES_FILE,
    UNPACKED_FILE,
    WEIGHTS_FILE,
    write_atomically,
)
from engine.tensors.dtypes import name_of
from engine.tensors.files import read_arguments
from engine.tensors.json_in import read_inputs
from engine.tensors.ports import TensorSpec
from engine.torch_private import tree_map
from engine.verify.uploads.feeds import Feed, Feeds, is_float

_PROBES, _MAX_PROBES_BYTES = 2, 1 << 20
_TIMEOUT, _RUN_SECONDS, _ENOUGH_SECONDS = 120, 20, 1
_MEASURED_ERRORS = 3
"""Two ways to compute in a reduced precision may differ by this many times the error that was measured."""
_REDUCED_DTYPES = ("float16", "bfloat16")
_REDUCED_OPERATORS = ("quantize", "qlinear", "integer", "nbits", "autocast")


def write_gpu_files(build: Path, source: Path, example: Feed | bytes | None, *, is_private: bool) -> None:
    """Of an example that `is_private`, only the dtypes and shapes are used.

    Nothing here can fail a conversion. The probes come last, so that after any failure the model counts as unchecked.
    """
    description = orjson.loads((build / DESCRIPTION_FILE).read_bytes())

    def write() -> None:
        if corrected := _cuda_graph(build, description):
            write_atomically(build / CUDA_FILE, corrected)
        if probes := _probes(build, source, description, example, is_private):
            write_atomically(build / PROBES_FILE, probes)

    try_forked("Preparing for GPUs", write, _TIMEOUT, has_jit_forks="prim::fork" in _operators(description))


def _cuda_graph(build: Path, description: Mapping[str, Any]) -> bytes | None:
    """The graph with its corrections for CUDA, if it needs any. The weights stay in the plain graph."""
    if _operators(description).isdisjoint(CORRECTED_ON_CUDA):
        return None
    model = ir.from_proto(onnx.load_model_from_string(without_weights(memoryview((build / ONNX_FILE).read_bytes()))))
    is_changed = correct_for_cuda(model, checks_indices=description["source"]["format"] == "onnx")
    return ir.to_proto(model).SerializeToString() if is_changed else None


def _probes(
    build: Path, source: Path, description: Mapping[str, Any], example: Feed | bytes | None, is_private: bool
) -> bytes | None:
    ports = [TensorSpec.from_json(entry) for entry in description["inputs"]]
    run, tolerance = _open(build, source, description), _tolerance(description)
    probes, content, started = list[Probe](), None, time.process_time()
    for inputs in _candidates(ports, _read_example(ports, example), is_private):
        if (probe := Probe.from_inputs(inputs)).size > MAX_INPUT_VALUES:
            continue
        try:
            outputs = run(probe.inputs())
        except GraphferryError:
            continue
        # A NaN shows that the inputs are not what the model is meant for.
        if any(is_float(array) and np.isnan(array).any() for _, array in tensors(outputs)):
            continue
        longer = [*probes, probe.with_results(outputs)]
        if len(saved := probes_to_bytes(longer, tolerance)) <= _MAX_PROBES_BYTES:
            probes, content = longer, saved
            if len(probes) == _PROBES or time.process_time() - started > _ENOUGH_SECONDS:
                break
    return content


def _open(build: Path, source: Path, description: Mapping[str, Any]) -> Callable[[Feed], Mapping[str, Any]]:
    if description["runtime"] == "torch":
        with (build / UNPACKED_FILE if (build / UNPACKED_FILE).exists() else source).open("rb") as file:
            return TorchSession(file, description, SessionConfig(threads=1)).run
    if (name := cache_folder_name()) and (cached := build / name / CACHED_GRAPH).exists():  # it loads at once
        reopen = partial(load_from_cache, folder=os.open(cached.parent, os.O_RDONLY))
        session = Session(cached.read_bytes(), threads=1, optimise=False, configure=reopen)
    else:
        weights = (build / WEIGHTS_FILE).open("rb") if (build / WEIGHTS_FILE).exists() else None
        session = Session(OnnxFiles((build / ONNX_FILE).read_bytes(), weights), threads=1)
    return partial(session.run_within, _RUN_SECONDS)


def _read_example(ports: Sequence[TensorSpec], example: Feed | bytes | None) -> Feed:
    names = [port.name for port in ports]
    if isinstance(example, bytes):
        with suppress(GraphferryError):
            return read_inputs(ports, read_arguments(example, names, "Example"))
    return {name: example[name] for name in names if name in example} if isinstance(example, dict) else {}


def _candidates(ports: Sequence[TensorSpec], example: Feed, is_private: bool) -> Iterator[Feed]:
    """Inputs to try, the most realistic first."""
    random, feeds = np.random.default_rng(0), Feeds([port for port in ports if not port.optional], ())

    def shuffled(array: Any) -> Any:
        return random.permutation(array.ravel()).reshape(array.shape)

    def drawn(array: Any, positive: bool) -> Any:
        return feeds.tensor(name_of(array.dtype), array.shape, positive)

    if is_private:  # a map's keys are the caller's data too
        example = {name: value for name, value in example.items() if not isinstance(value, dict)}
    if example:
        rest = feeds.resized(next(feeds.synthetic(), {}), feeds.sizes(example))  # such as a gradient model's seeds
        if not is_private:
            yield from (rest | example, rest | tree_map(shuffled, example))
        for positive in (False, True, True):
            yield rest | tree_map(partial(drawn, positive=positive), example)
    yield from feeds.synthetic()


def _tolerance(description: Mapping[str, Any]) -> Tolerance:
    graphs, precision = _graphs(description), description.get("precision", "float32")
    values = (value for graph in graphs for key in ("inputs", "initializers", "values") for value in graph.get(key, ()))
    operators = " ".join(_operators(description)).lower()
    is_reduced = (
        precision in ("tf32", "float16", "int8")
        or any(value["dtype"] in _REDUCED_DTYPES for value in values)
        or any(word in operators for word in _REDUCED_OPERATORS)
    )
    error = description["precision_error"].get("max_abs_error") if precision in ("float16", "int8") else None
    return Tolerance(is_reduced, _MEASURED_ERRORS * (error or 0.0))


def _operators(description: Mapping[str, Any]) -> set[str]:
    return {node["op_type"] for graph in _graphs(description) for node in graph["nodes"]}


def _graphs(description: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The description's graph, and the bodies of its nodes."""
    graphs = [{**description["graph"], "inputs": description["inputs"]}]
    for graph in graphs:
        yield graph
        attributes = (each for node in graph["nodes"] for each in node["attributes"].values())
        graphs += [each for each in attributes if isinstance(each, dict) and "nodes" in each]
