"""Captures a PyTorch call as a CUDA graph."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

_WARM_UP_CALLS = 3
_POOLED_STREAMS = 32
_streams: WeakKeyDictionary[object, int] = WeakKeyDictionary()
"""The stream of each live graph."""
_abandoned: list[object] = []
"""Graphs whose capture could not be ended. They are kept alive, since some PyTorch allocators still point at them."""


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
