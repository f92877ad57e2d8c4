"""Asks NVIDIA's driver about this machine's GPUs, without importing a framework."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from engine.errors import Code, GraphferryError

_DRIVER = "libcuda.so.1"
GPU_MEMORY_FRACTION = 0.9
"""The part of a GPU's memory that models may use. The rest is for the libraries' workspaces."""
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class DeviceCheck(NamedTuple):
    """How a model's probes came out on one kind of GPU."""

    device: str
    """As `gpu_kind` gives it."""
    status: str
    """`passed`, `partial`, `failed` or `unchecked`."""
    detail: str = ""


def count_gpus() -> int:
    """Honours CUDA_VISIBLE_DEVICES. Raises if there is no GPU."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        raise no_gpu_error("NVIDIA's driver (libcuda.so.1) is not installed. In Docker, pass --gpus all") from None
    count = ctypes.c_int()
    if (status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        raise no_gpu_error(
            f"NVIDIA's driver finds no device (CUDA status {status}). Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    return count.value


def installed_gpus(pci_devices: Path = _PCI_DEVICES) -> list[str]:
    """The PCI addresses of NVIDIA's GPUs, which Linux lists even without their driver."""
    found = []
    for device in sorted(pci_devices.glob("*")):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            found += [device.name] if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS) else []
    return found


def gpu_kind(device: str) -> str:
    """Such as `NVIDIA L4, CUDA 13.0`: the card, and the version that its driver supports."""
    driver, gpu, name, version = ctypes.CDLL(_DRIVER), ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_int()
    driver.cuInit(0)
    driver.cuDeviceGet(ctypes.byref(gpu), int(device.partition(":")[2]))
    driver.cuDeviceGetName(name, len(name), gpu)
    driver.cuDriverGetVersion(ctypes.byref(version))
    return f"{name.value.decode(errors='replace')}, CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def free_gpu_memory(device: str) -> int | None:
    """None for the CPU, or if the driver fails. This creates a CUDA context, so only the GPU's worker may call it."""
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
    """The driver and the GPU's primary context, which the backends use too."""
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


def no_gpu_error(reason: str) -> GraphferryError:
    return GraphferryError(Code.DEVICE_UNAVAILABLE, f"There is no usable GPU: {reason}.")
