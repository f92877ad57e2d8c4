"""A PyTorch session for GPU workers, with a frozen graph, inference mode, a stream for copies, and CUDA graphs."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from engine.backends.base import SessionConfig
from engine.backends.cuda.cuda_graphs import Feed, GraphCache, ModelCall, same_results
from engine.backends.cuda.pinned_memory import PinnedBuffers, Staged
from engine.backends.pytorch.session import TorchSession, explained
from engine.errors import DeviceLostError, GraphferryError, OutOfMemoryError
from engine.importer.interface.interface import PYTORCH_ERRORS
from engine.importer.interface.outputs import pick, with_fields
from engine.importer.interpreter.visitor import changeable_attributes
from engine.importer.ir.attributes import cloned
from engine.importer.torchscript.program import TorchScript
from engine.tensors.dtypes import Array
from engine.tensors.ports import Datum
from engine.torch_private import frozen_method, tree_map, unfused

log = logging.getLogger("graphferry")
_WARM_UP_CALLS = 3
_POOLED_STREAMS = 32
_streams: WeakKeyDictionary[object, int] = WeakKeyDictionary()
"""The stream of each live graph."""
_abandoned: list[object] = []
"""Graphs whose capture could not be ended. They are kept alive, since some PyTorch allocators still point at them."""


class CudaTorchSession(TorchSession):
    """It falls back to `TorchSession`'s calls if the model has state or autograd, or its frozen form differs."""

    def __init__(self, source: BinaryIO, description: Mapping[str, Any], config: SessionConfig) -> None:
        super().__init__(source, description, config)
        self._on_gpu, self._reduced = self.device != "cpu", config.tf32
        self._staging = PinnedBuffers(
            lambda size: torch.empty(size, dtype=torch.uint8, pin_memory=self._on_gpu).numpy()
        )
        # Streams are handed out in turn from a pool for each priority, so a capture is never given this one.
        self._copies = torch.cuda.Stream(self.device, priority=-1) if self._on_gpu else None
        self.frozen, self._is_verified = None if config.repeatable else self._freeze(), False
        self.graph_cache = GraphCache(self._run_frozen, self._record, pads=config.independent_rows, reduced=config.tf32)

    def _freeze(self) -> Callable[..., Any] | None:
        script = self._script
        if isinstance(script, TorchScript) and not (self._state or script.autograd or changeable_attributes(script)):
            with suppress(*PYTORCH_ERRORS):  # as in training mode
                return frozen_method(script.module, script.method)
        return None

    def stage(self, inputs: Mapping[str, Datum]) -> Mapping[str, Datum]:
        """Copies them to the GPU while the request before this one computes."""
        with self._on_device():
            if (staged := self._staging.hold(inputs)) is None:
                return inputs
            if self._copies is not None:
                with torch.cuda.stream(self._copies):
                    sent = {name: torch.from_numpy(x).to(self.device, non_blocking=True) for name, x in staged.items()}
                    done = self._copies.record_event()
                done.synchronize()  # only this slot waits, and its buffer is then free again
                staged.sent = sent
            return staged

    def run(self, inputs: Mapping[str, Datum], outputs: Sequence[str] | None = None) -> dict[str, Datum]:
        with self._on_device():
            results = self.graph_cache.run(inputs) if self._is_verified else self._verify_frozen(inputs)
        return {name: results[name] for name in outputs} if outputs else results

    def run_keeping(
        self, inputs: Mapping[str, Any], outputs: Sequence[str], kept: Sequence[str]
    ) -> tuple[dict[str, Datum], dict[str, Any]]:
        with self._on_device():
            return super().run_keeping(inputs, outputs, kept)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with explained(self.device):
            if self._on_gpu:
                torch.cuda.set_device(self.device)  # each slot's thread has its own current GPU
            yield

    def _tensors(self, inputs: Mapping[str, Datum]) -> dict[str, Any]:
        if not isinstance(inputs, Staged) or not inputs.sent:
            return super()._tensors(inputs)
        sent, inputs.sent = inputs.sent, None  # the model may write to them, so they serve one call
        for tensor in sent.values():
            tensor.record_stream(torch.cuda.current_stream())
        return dict(sent)

    def _verify_frozen(self, inputs: Mapping[str, Datum]) -> dict[str, Datum]:
        expected = super().run(inputs)
        if self.frozen:
            self._is_verified = same_results(self._run_frozen(inputs), expected, reduced=self._reduced)
            if not self._is_verified:
                log.info("A model runs unfrozen and without CUDA graphs, since its frozen form did not match it.")
                self.frozen = None
        return expected

    def _call_frozen(self, given: Mapping[str, Any]) -> Any:
        assert self.frozen is not None
        with torch.inference_mode(), unfused():
            return with_fields(self.frozen(*self._arguments(given)))

    def _run_frozen(self, inputs: Mapping[str, Datum]) -> dict[str, Datum]:
        try:
            with explained(self.device):
                return self._outputs(self._call_frozen(self._tensors(inputs)), {}, None)
        except (DeviceLostError, OutOfMemoryError):
            raise
        except GraphferryError:  # inference mode refuses some programs, and the plain call's error is clearer
            return super().run(inputs)

    def _record(self, feed: Feed, results: Feed) -> ModelCall:
        def call() -> dict[str, Any]:
            result = self._call_frozen(cloned(arguments))  # the model may write to them
            return {name: pick(result, self._paths[name]) for name in results}

        def replay(given: Feed) -> dict[str, Array]:
            with explained(self.device):
                for name, tensor in arguments.items():
                    np.copyto(hosts_in[name].numpy(), given[name])
                    tensor.copy_(hosts_in[name], non_blocking=True)
                for name, tensor in launch().items():
                    hosts_out[name].copy_(tensor, non_blocking=True)
                if self._on_gpu:
                    torch.cuda.current_stream().synchronize()
            return {name: host.numpy().copy() for name, host in hosts_out.items()}

        with explained(self.device):
            hosts_in, hosts_out = tree_map(self._pinned, (dict(feed), dict(results)))
            arguments = {name: host.to(self.device, copy=True) for name, host in hosts_in.items()}
            launch = captured(call, self.device) if self._on_gpu else call
        return replay

    def _pinned(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array.copy())
        return tensor.pin_memory() if self._on_gpu else tensor


def captured(call: Callable[[], dict[str, Any]], device: str) -> Callable[[], dict[str, Any]]:
    """Captures `call`. The function returned replays its kernels, and returns the same tensors with new contents."""
    gc.collect()  # a dead graph that was collected during the capture would spoil it
    graph = torch.cuda.CUDAGraph()
    stream = own_stream(graph, device)
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):
                call()
            _check_no_sync(call)
            stream.synchronize()
            graph.capture_begin(capture_error_mode="thread_local")  # the other slot may be copying
            try:
                results = call()
            finally:
                _end(graph)
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    if not all(tensor.is_cuda for tensor in results.values()):
        raise RuntimeError("a result is made on the CPU, where a replay would not make it again")

    def replay() -> dict[str, Any]:
        graph.replay()
        return results

    return replay


def own_stream(graph: object, device: str) -> torch.cuda.Stream:
    """Graphs must not share a stream: freeing one frees the stream's cuBLAS workspace, which the other still uses."""
    for _ in range(_POOLED_STREAMS):
        stream: torch.cuda.Stream = torch.cuda.Stream(device)
        if stream.cuda_stream not in _streams.values():
            _streams[graph] = stream.cuda_stream
            return stream
    raise RuntimeError("each of PyTorch's streams has a graph already")


def _end(graph: torch.cuda.CUDAGraph) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _abandoned.append(graph)
        raise


def _check_no_sync(call: Callable[[], object]) -> None:
    """Raises if the call waits for the GPU. Finding that out in the middle of a capture leaves more to clean up."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
