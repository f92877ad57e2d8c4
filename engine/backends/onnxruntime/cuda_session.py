"""An ONNX Runtime session for GPU workers, with I/O binding and CUDA graphs.

Each CUDA graph has a session of its own, with fixed shapes. ONNX Runtime can then fold away the arithmetic on sizes,
which it would run on the CPU and refuse to capture. Also, it cannot free one graph of a session, and a replay writes to
addresses that a shared arena would have given to others.
"""

from __future__ import annotations

import logging
import mmap
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import IO, Any, NamedTuple

import numpy as np
import onnxruntime as ort

from engine.backends.base import ModelSession, SessionConfig
from engine.backends.cuda.capture_lock import CaptureLock
from engine.backends.cuda.cuda_graphs import Feed, GraphCache, is_numeric
from engine.backends.cuda.pinned_memory import PinnedBuffers
from engine.backends.failures import explain
from engine.backends.onnxruntime.cuda_provider import CPU, gpu_index, pinned_bytes, select, share_arena
from engine.backends.onnxruntime.input_asserts import GuardedGraph
from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import GraphferryError
from engine.tensors.dtypes import Array
from engine.tensors.ports import Datum

log = logging.getLogger("graphferry")
_GRAPHS_FRACTION = 0.2
"""The part of the worker's GPU memory that recordings may use."""
_WORKING_BYTES = 256 << 20
"""What a recording may take beyond twice its weights."""
_LOCK_SECONDS = 0.2
"""How long a capture waits for the other slot to end its run. Under steady load that slot is hardly ever idle."""
_capture_lock = CaptureLock()
_recordings: weakref.WeakSet[_Recording] = weakref.WeakSet()
_replayer = ThreadPoolExecutor(1, "replayer")
"""ONNX Runtime keeps a graph for the thread that recorded it, and a model's requests come from both slots."""


@cache
def _pinned_buffers(device: str) -> PinnedBuffers:
    return PinnedBuffers(partial(pinned_bytes, device))


class _DeviceTensor(NamedTuple):
    """State that stays on the device."""

    value: Any
    shape: Sequence[int]
    nbytes: int


class CudaSession(ModelSession):
    """`corrected` is the graph with its corrections for CUDA and without its weights, if the build has one."""

    def __init__(
        self, graph: IO[bytes], weights: IO[bytes] | None, config: SessionConfig, corrected: IO[bytes] | None = None
    ) -> None:
        mapped = memoryview(mmap.mmap(graph.fileno(), 0, access=mmap.ACCESS_READ))
        parsed = GuardedGraph(memoryview(corrected.read()), mapped) if corrected else GuardedGraph(mapped)
        with _capture_lock.shared():
            select(config.device)
            files = OnnxFiles(parsed.whole() if corrected else bytes(mapped), weights)
            configure = partial(_configure, config)
            session = Session(files, config.device, config.threads, configure=configure, cuda=_options(config))
        self.device = session.device
        self.cpu_nodes = Counter() if self.device == "cpu" else _cpu_nodes(session.native)
        """The nodes left on the CPU, by operator. They include arithmetic on sizes, which ONNX Runtime keeps there."""
        if self.cpu_nodes:
            listed = ", ".join(f"{count} {op!r}" for op, count in self.cpu_nodes.most_common())
            log.info("A model on %s has nodes that stay on the CPU: %s", self.device, listed)
        self._session, self._plain = session, partial(_run_bound, session)
        self.graph_cache: GraphCache | None = None
        may_replay = session.binds and not weights and not config.repeatable
        if may_replay and not parsed.has_bodies:
            record = partial(_record, parsed, 2 * len(mapped) + _WORKING_BYTES, config._replace(device=self.device))
            reduced = config.tf32 or parsed.has_float16
            self.graph_cache = GraphCache(self._plain, record, pads=config.independent_rows, reduced=reduced)

    def stage(self, inputs: Mapping[str, Datum]) -> Mapping[str, Datum]:
        with _capture_lock.shared():
            return _pinned_buffers(self.device).hold(inputs) or inputs

    def run(self, inputs: Mapping[str, Datum], outputs: Sequence[str] | None = None) -> dict[str, Datum]:
        if self.graph_cache is None:
            return self._plain(inputs, outputs)
        results = self.graph_cache.run(inputs)
        return {name: results[name] for name in outputs} if outputs else results

    def run_keeping(
        self, inputs: Mapping[str, Any], outputs: Sequence[str], kept: Sequence[str]
    ) -> tuple[dict[str, Datum], dict[str, Any]]:
        """Uses no CUDA graph, whose buffers the next run would overwrite."""
        session, names = self._session, [*dict.fromkeys((*outputs, *kept))]
        with _capture_lock.shared():
            select(self.device)
            if not session.binds_outputs or not all(map(_can_bind, inputs.values())):
                feed = {name: x.value.numpy() if isinstance(x, _DeviceTensor) else x for name, x in inputs.items()}
                return session.run_keeping(feed, outputs, kept)
            values = dict(zip(names, _bind_and_run(session, inputs, names, kept).get_outputs(), strict=True))
            on_device = {name: _DeviceTensor(x := values[name], x.shape(), x.tensor_size_in_bytes()) for name in kept}
            return {name: values[name].numpy() for name in outputs}, on_device

    def interrupt(self) -> None:
        self._session.interrupt()


def _can_bind(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray)
    return value.dtype.isbuiltin == 1 and value.dtype.kind in "biuf" if is_array else isinstance(value, _DeviceTensor)


def _options(config: SessionConfig) -> dict[str, object]:
    return {"use_tf32": int(config.tf32)}


def _configure(config: SessionConfig, options: Any) -> None:
    options.enable_cpu_mem_arena = False
    if config.device == "cpu":
        return
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if config.gpu_memory:  # weights use the arena too, since reserving them outside it would disable its limit
        share_arena(config.device, int(config.gpu_memory * (1 - _GRAPHS_FRACTION)))
        options.add_session_config_entry("session.use_env_allocators", "1")


def _cpu_nodes(native: Any) -> Counter[str]:
    parts = (part for part in native.get_provider_graph_assignment_info() if part.ep_name == CPU)
    return Counter(node.op_type for part in parts for node in part.get_nodes())


def _run_bound(session: Session, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Datum]:
    with _capture_lock.shared():
        select(session.device)
        if not session.binds or not all(map(is_numeric, inputs.values())):
            return session.run(inputs, outputs)
        names = outputs or session.outputs
        return dict(zip(names, _bind_and_run(session, inputs, names).copy_outputs_to_cpu(), strict=True))


def _bind_and_run(session: Session, inputs: Mapping[str, Any], names: Sequence[str], kept: Sequence[str] = ()) -> Any:
    """Returns the binding. Its outputs are in host memory, except for those in `kept`."""
    device = session.device.partition(":")[0], gpu_index(session.device)
    try:
        binding = session.native.io_binding()
        for name, value in inputs.items():
            if isinstance(value, _DeviceTensor):
                binding.bind_ortvalue_input(name, value.value)
            else:
                binding.bind_cpu_input(name, np.require(value, requirements="C"))
        for name in names:
            binding.bind_output(name, *(device if name in kept else ()))
        binding.synchronize_inputs()
        session.native.run_with_iobinding(binding, session.run_options)
        binding.synchronize_outputs()
    except Exception as error:
        raise explain(error, session.device) from None
    return binding


def _record(graph: GuardedGraph, size: int, config: SessionConfig, feed: Feed, results: Feed) -> _Recording | None:
    return _replayer.submit(_record_here, graph, size, config, feed, results).result()


def _record_here(graph: GuardedGraph, size: int, config: SessionConfig, feed: Feed, results: Feed) -> _Recording | None:
    if config.gpu_memory and size + sum(each.size for each in _recordings) > _GRAPHS_FRACTION * config.gpu_memory:
        return None
    try:
        recording = _Recording(graph, size, config, feed, results)
    except Exception as error:
        raise error if isinstance(error, GraphferryError) else explain(error, config.device) from None
    with _capture_lock.exclusive(_LOCK_SECONDS) as is_alone:
        if not is_alone:
            return None
        recording.replay(feed)  # in its first call ONNX Runtime warms up, and then captures
    _recordings.add(recording)
    return recording


class _Buffer:
    """A tensor at a fixed address on the device, and its counterpart in pinned host memory."""

    def __init__(self, like: Array, device: str) -> None:
        self.array = pinned_bytes(device, like.nbytes).view(like.dtype).reshape(like.shape)
        self.host = ort.OrtValue.ortvalue_from_numpy(self.array)
        self.device = ort.OrtValue.ortvalue_from_shape_and_type(
            like.shape, like.dtype.type, device.partition(":")[0], gpu_index(device)
        )


class _Recording:
    def __init__(self, graph: GuardedGraph, size: int, config: SessionConfig, feed: Feed, results: Feed) -> None:
        def configure(options: Any) -> None:
            options.enable_cpu_mem_arena = False
            for name, array in feed.items():
                for axis, length in zip(graph.axes(name), array.shape, strict=False):
                    if axis:
                        options.add_free_dimension_override_by_name(axis, length)

        self.size, self._device = size, config.device
        select(config.device)
        self._guard = Session(guard, threads=1) if (guard := graph.guard()) else None
        exact = {"enable_cuda_graph": 1, "gpu_mem_limit": size, "arena_extend_strategy": "kSameAsRequested"}
        self._session = Session(
            graph.unguarded(), config.device, config.threads, configure=configure, cuda=_options(config) | exact
        )
        self._inputs = {name: _Buffer(array, config.device) for name, array in feed.items()}
        self._outputs = {name: _Buffer(array, config.device) for name, array in results.items()}
        self._binding = self._session.native.io_binding()
        for name, buffer in self._inputs.items():
            self._binding.bind_ortvalue_input(name, buffer.device)
        for name, buffer in self._outputs.items():
            self._binding.bind_ortvalue_output(name, buffer.device)

    def __call__(self, feed: Feed) -> dict[str, Array]:
        return _replayer.submit(self.replay, feed).result()

    def replay(self, feed: Feed) -> dict[str, Array]:
        if self._guard:
            self._guard.run(feed)
        try:
            for name, buffer in self._inputs.items():
                np.copyto(buffer.array, feed[name])
                buffer.device.update_inplace(buffer.host)
            self._session.native.run_with_iobinding(self._binding)
            for buffer in self._outputs.values():
                buffer.host.update_inplace(buffer.device)
        except Exception as error:
            raise explain(error, self._device) from None
        return {name: buffer.array.copy() for name, buffer in self._outputs.items()}
