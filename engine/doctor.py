"""Checks this machine's GPU driver and libraries, reports what a server would use, and says how to fix what is missing.

`python -m engine.doctor DEVICE` prints the findings as JSON, for `graphferry doctor`.
"""

from __future__ import annotations

import asyncio
import ctypes
import json
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import metadata
from typing import NamedTuple

import onnxruntime as ort
import torch

from engine.backends.onnxruntime.cuda_provider import CUDA, load_libraries
from engine.backends.onnxruntime.session import check_device
from engine.devices import count_gpus
from engine.errors import GraphferryError, summarise
from engine.pool.pool import Pool
from engine.settings import EngineSettings

_LIBRARIES = ("libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcurand.so.10", "libcudnn.so.9")
_MIN_DRIVER = 13000
"""As cuDriverGetVersion gives it."""
_BUILDS = ("onnxruntime", "onnxruntime-gpu")
_INSTALL_TORCH = (
    "Install PyPI's build of PyTorch, which brings CUDA 13 and cuDNN 9: "
    f"pip install --force-reinstall torch=={torch.__version__.partition('+')[0]}"
)
_INSTALL_ORT = "pip uninstall onnxruntime onnxruntime-gpu, and then pip install onnxruntime-gpu."


class Finding(NamedTuple):
    topic: str
    status: str
    """`ok`, `warning` or `failed`."""
    detail: str
    remedy: str | None = None


def examine(device: str) -> Iterator[Finding]:
    """Missing GPU support is a failure with `cuda`, a warning with `auto`, and no problem with `cpu`."""
    if_missing = {"cpu": "ok", "auto": "warning"}.get(device, "failed")
    gpus, driver = _driver(if_missing)
    onnx_runtime = _onnx_runtime(if_missing, gpus)
    for finding in (driver, _libraries(if_missing), onnx_runtime, _pytorch(if_missing, gpus)):
        yield finding._replace(remedy=None) if finding.status == "ok" else finding
    yield asyncio.run(_workers(device, gpus_work=bool(gpus) and not onnx_runtime.remedy))


def _driver(if_missing: str) -> tuple[int, Finding]:
    """Also returns the number of GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    setting = "" if visible is None else f" CUDA_VISIBLE_DEVICES is {visible!r}."
    try:
        count = count_gpus()
    except GraphferryError as error:
        remedy = "To use a GPU, install NVIDIA's driver 580 or later, and see that nvidia-smi lists the card."
        return 0, Finding("driver", if_missing, error.detail + setting, remedy)
    driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    cards = "; ".join(_card(driver, number) for number in range(count))
    detail = f"It supports CUDA {version.value // 1000}.{version.value % 1000 // 10}, and finds {cards}.{setting}"
    if version.value < _MIN_DRIVER:
        return count, Finding("driver", if_missing, detail, "CUDA 13 needs NVIDIA's driver 580 or later: upgrade it.")
    return count, Finding("driver", "ok", detail)


def _card(driver: ctypes.CDLL, number: int) -> str:
    gpu, name, memory = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_size_t()
    driver.cuDeviceGet(ctypes.byref(gpu), number)
    driver.cuDeviceGetName(name, len(name), gpu)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), gpu)
    return f"cuda:{number}, {name.value.decode(errors='replace')} with {memory.value / 2**30:.0f} GB"


def _libraries(if_missing: str) -> Finding:
    load_libraries()
    missing = []
    for name in _LIBRARIES:
        try:
            ctypes.CDLL(name)
        except OSError:
            missing.append(name)
    if missing:
        return Finding(
            "libraries", if_missing, f"A GPU needs {', '.join(missing)}, which cannot be loaded.", _INSTALL_TORCH
        )
    return Finding("libraries", "ok", f"{', '.join(_LIBRARIES)} are loaded.")


def _onnx_runtime(if_missing: str, gpus: int) -> Finding:
    topic, providers = "ONNX Runtime", ort.get_available_providers()
    detail = f"{ort.__version__}, built with the providers {', '.join(providers)}."
    if all(any(metadata.distributions(name=name)) for name in _BUILDS):
        both = "Both onnxruntime and onnxruntime-gpu are installed, and one has overwritten the other."
        return Finding(topic, "warning", f"{detail} {both}", _INSTALL_ORT)
    if CUDA not in providers:
        return Finding(topic, if_missing, f"{detail} It cannot use a GPU.", _INSTALL_ORT)
    failures = []
    for number in range(gpus):
        try:
            check_device(f"cuda:{number}")
        except GraphferryError as error:
            failures.append(error.detail)
    if failures:
        return Finding(topic, if_missing, " ".join([detail, *failures]), "Mend the driver and the libraries first.")
    return Finding(topic, "ok", f"{detail} {'A model ran on each GPU.' if gpus else 'Only the CPU is there to use.'}")


def _pytorch(if_missing: str, gpus: int) -> Finding:
    if not torch.version.cuda:
        detail = f"{torch.__version__}, built without CUDA, so models with runtime=torch run on the CPU."
        return Finding("PyTorch", if_missing if gpus else "ok", detail, _INSTALL_TORCH)
    detail = f"{torch.__version__}, built for CUDA {torch.version.cuda}."
    try:
        for number in range(gpus):
            torch.ones(1, device=f"cuda:{number}").neg().item()
    except RuntimeError as error:
        remedy = "Upgrade the driver, or install a build of PyTorch that suits it and the card."
        return Finding("PyTorch", if_missing, f"{detail} It fails on a GPU: {summarise(error, 300)}.", remedy)
    return Finding("PyTorch", "ok", detail + (" A kernel ran on each GPU." if gpus else ""))


async def _workers(device: str, *, gpus_work: bool) -> Finding:
    """Starts sandboxed workers as a server would, and reports where they run."""
    topic, pool = "will use", Pool(EngineSettings(device))
    unconfined = "A GPU works outside the sandbox, so try --confine off, and please report it."
    try:
        await pool.start()
        devices = pool.scheduler.snapshot().devices
    except GraphferryError as error:
        remedy = unconfined if gpus_work and device == "cuda" else "Mend the above, or choose another --device."
        return Finding(topic, "failed", f"With --device {device} the server would not start. {error.detail}", remedy)
    finally:
        await pool.stop()
    listed = ", ".join(f"{state.workers} worker(s) on {name}" for name, state in devices.items())
    detail = f"With --device {device}: {listed}."
    if pool.unused_gpus:
        unused = " ".join(f"The GPU {name} is not used. {reason}" for name, reason in pool.unused_gpus.items())
        return Finding(topic, "warning", f"{detail} {unused}", unconfined if gpus_work else "Mend the above.")
    return Finding(topic, "ok", detail)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):  # ONNX Runtime prints some of its complaints
        findings = [finding._asdict() for finding in examine(sys.argv[1] if len(sys.argv) > 1 else "auto")]
    json.dump(findings, sys.stdout)
