"""ONNX Runtime's CUDA provider: its libraries, its options and its memory."""

from __future__ import annotations

import ctypes
import weakref
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from engine.errors import OutOfMemoryError
from engine.tensors.dtypes import Array

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_DOUBLING = 0
"""How an arena grows. Exact sizes would leave it in pieces that no later shape fits."""
_PORTABLE = 1


def gpu_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def providers(device: str, **options: object) -> list[Any]:
    if device == "cpu":
        return [CPU]
    load_libraries()
    # TF32 changes answers, and the exhaustive convolution search stalls each new shape.
    defaults = {"device_id": gpu_index(device), "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
    return [(CUDA, {name: str(value) for name, value in (defaults | options).items()}), CPU]


@cache
def load_libraries() -> str:
    """Loads CUDA and cuDNN from the wheels that come with PyTorch, and gives ONNX Runtime's complaints."""
    with redirect_stdout(StringIO()) as complaints:
        ort.preload_dlls()
    # NVRTC, which cuDNN compiles kernels with, opens this by its bare name. ONNX Runtime does not preload it.
    for path in Path(ort.__file__).parent.parent.glob("nvidia/*/lib/libnvrtc-builtins.so.*[0-9]"):
        ctypes.CDLL(str(path))
    return " ".join(complaints.getvalue().split())[:400]


@cache
def share_arena(device: str, limit: int) -> None:
    """Registers one arena for all sessions that opt in. The option `gpu_mem_limit` would limit each one separately."""
    load_libraries()
    memory = ort.OrtMemoryInfo(
        "Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, gpu_index(device), ort.OrtMemType.DEFAULT
    )
    arena = ort.OrtArenaCfg({"max_mem": limit, "arena_extend_strategy": _DOUBLING})
    ort.create_and_register_allocator_v2(CUDA, memory, {"device_id": str(gpu_index(device))}, arena)


@cache
def _runtime() -> ctypes.CDLL:
    load_libraries()
    return ctypes.CDLL(f"libcudart.so.{ort.cuda_version.partition('.')[0]}")


def select(device: str) -> None:
    """Sets this thread's current GPU. Without that, a copy would create a context on GPU 0."""
    if device != "cpu":
        _runtime().cudaSetDevice(gpu_index(device))


def pinned_bytes(device: str, size: int) -> Array:
    """Host memory that the GPU can read directly. It is freed with the last array that views it."""
    if device == "cpu":
        return np.empty(size, np.uint8)
    select(device)
    address = ctypes.c_void_p()
    if _runtime().cudaHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), _PORTABLE) or not address.value:
        _runtime().cudaGetLastError()  # or the next kernel would report it
        raise OutOfMemoryError("There is no memory left to pin for this input. Send a smaller one.")
    memory = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(memory, _runtime().cudaFreeHost, address)
    return np.frombuffer(memoryview(memory), np.uint8)
