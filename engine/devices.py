"""Which workers to start, on this machine's GPUs or cores."""

from __future__ import annotations

import ctypes
import math
import re
from dataclasses import dataclass
from functools import cache, cached_property

from engine.errors import Code, GraphferryError

_DRIVER = "libcuda.so.1"
_MOST_CPU_WORKERS = 16
"""Each worker holds its own copy of a model, so further cores become threads."""
GPU_SHARE = 0.9
"""Of a GPU's memory, what models may have. The rest is for the libraries' workspaces."""


@dataclass(frozen=True)
class WorkerSpec:
    """What one worker is."""

    device: str
    threads: int
    runtime: str = "onnxruntime"
    host: str = ""
    """Empty for this machine."""
    host_memory: int | None = None
    """In bytes, for another machine."""

    @cached_property
    def place(self) -> str:
        """Workers in one place share its memory."""
        return f"{self.host}/{self.device}" if self.host else self.device

    @cached_property
    def is_far(self) -> bool:
        """Whether models and tensors take a while to get there."""
        return self.place != "cpu"

    @property
    def lanes(self) -> int:
        """How many trips it can hold at once."""
        return 1 if self.runtime == "torch" and not self.is_far else 2


def count_gpus() -> int:
    """As the driver reports it, which honours CUDA_VISIBLE_DEVICES. Raises where there is none."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        raise _no_gpu("NVIDIA's driver (libcuda.so.1) is not installed. In Docker, pass --gpus all") from None
    count = ctypes.c_int()
    if (status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        raise _no_gpu(
            f"NVIDIA's driver finds no device (CUDA status {status}). Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    return count.value


def free_gpu_memory(device: str) -> int | None:
    """None for the CPU, or where the driver does not say. It opens the GPU, so only its worker may ask."""
    if device == "cpu" or not (opened := _open_gpu(int(device.partition(":")[2]))):
        return None
    driver, context = opened
    if driver.cuCtxPushCurrent_v2(context):
        return None
    free = ctypes.c_size_t()
    status = driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(ctypes.c_size_t()))
    driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    return None if status else free.value


@cache
def _open_gpu(number: int) -> tuple[ctypes.CDLL, ctypes.c_void_p] | None:
    """The driver, and the GPU's primary context, which the runtimes use too."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return None
    gpu, context = ctypes.c_int(), ctypes.c_void_p()
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(gpu), number)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu)
    )
    return None if status else (driver, context)


def _no_gpu(reason: str) -> GraphferryError:
    return GraphferryError(Code.DEVICE_UNAVAILABLE, f"There is no usable GPU: {reason}.")


def cpu_shares(workers: int | None, cores: int) -> list[WorkerSpec]:
    count = workers or cores // math.ceil(cores / _MOST_CPU_WORKERS)
    return [WorkerSpec("cpu", max(1, cores // count))] * count


def gpu_shares(device: str, workers: int | None, cores: int, gpus: int) -> list[WorkerSpec]:
    chosen = list(dict.fromkeys(map(int, re.findall(r"\d+", device)))) or list(range(gpus))
    if max(chosen) >= gpus:
        raise _no_gpu(f"cuda:{max(chosen)} was asked for, but the driver finds {gpus}, counted from 0")
    count = workers or len(chosen)
    return [WorkerSpec(f"cuda:{chosen[i % len(chosen)]}", max(1, cores // count)) for i in range(count)]
