"""Checks a model on a GPU as it is loaded, against the results that its build has from the CPU."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from engine.backends.base import ModelSession, SessionConfig
from engine.backends.probes import Probe, Tolerance, probes_from_bytes
from engine.devices import DeviceCheck, gpu_kind
from engine.errors import DeviceLostError, GraphferryError, OutOfMemoryError, excerpt
from engine.tensors.compare import FLOAT_TOLERANCES

_REPEATS, _REPEAT_SECONDS = 16, 5
_NUDGE, _REDUCED_NUDGE = 1e-6, 1e-3
"""Relative changes to an input, of about the size of a few roundings."""
_MIN_EXPLAINED = 0.1
"""The CPU must itself change at least this many values for each that the GPU changes, to excuse the GPU."""
_ON_THE_CPU = "It is served on the CPU instead."
_NO_PROBES = "This build has no probes. To get some, delete the model and convert it again with an example."

_Opener = Callable[[dict[str, int], SessionConfig], ModelSession]


def open_checked(
    open_session: _Opener,
    files: dict[str, int],
    config: SessionConfig,
    earlier: Mapping[str, str],
    report: Callable[[DeviceCheck], None],
    is_alone: Callable[[], bool],
) -> ModelSession:
    """The model on the config's device, or on the CPU if a GPU is wrong. `earlier` has a status by kind of GPU.

    A fault of the device is this model's only if it `is_alone` there. Otherwise the next load checks it again.
    """
    if config.device == "cpu":
        return open_session(files, config)
    kind = gpu_kind(config.device)

    def on_cpu() -> ModelSession:
        for descriptor in files.values():
            os.lseek(descriptor, 0, os.SEEK_SET)
        # The probes' results are those of the float32 graph, which is what a GPU gets of a bfloat16 model.
        in_float32 = {role: descriptor for role, descriptor in files.items() if role != "openvino"}
        return open_session(in_float32, config._replace(device="cpu", ragged=False))

    if earlier.get(kind) == "failed":
        return on_cpu()
    if earlier.get(kind) in ("passed", "partial"):
        return open_session(files, config)
    try:
        session, status, detail = _check(open_session(files, config), on_cpu, *_read_probes(files))
    except OutOfMemoryError:
        raise
    except DeviceLostError as error:
        if is_alone():
            report(DeviceCheck(kind, "failed", f"{_ON_THE_CPU} {error.detail}"))
        raise
    except GraphferryError as error:
        # If the CPU cannot load it either, this raises, and the GPU is not blamed.
        session, status, detail = on_cpu(), "failed", f"{_ON_THE_CPU} {error.detail.partition(' Check the input')[0]}"
    if status:
        report(DeviceCheck(kind, status, detail))
    return session


def _check(
    gpu: ModelSession, on_cpu: Callable[[], ModelSession], probes: list[Probe], tolerance: Tolerance
) -> tuple[ModelSession, str | None, str]:
    """The session to serve, with a status and its detail. There is no status if the backend itself chose the CPU."""
    if gpu.device == "cpu":
        return gpu, None, ""
    if not probes:
        return gpu, "unchecked", _NO_PROBES
    try:
        found = [probe.differences(gpu.run(gpu.stage(probe.inputs()), None), tolerance) for probe in probes]
    except OutOfMemoryError:
        return gpu, "unchecked", "A probe did not fit into the GPU's memory. The next load tries again."
    if not any(found):
        return gpu, "passed", ""
    cpu = on_cpu()
    for probe, differing in zip(probes, found, strict=True):
        for name, part in _unexplained(cpu, probe, differing, tolerance).items():
            cause = f"On a probe, the GPU's output {excerpt(name)} differed in {math.ceil(100 * part)}% of its values."
            return cpu, "failed", f"{_ON_THE_CPU} {cause}"
    name = next(name for differing in found for name in differing)
    return gpu, "partial", f"Some outputs, such as {excerpt(name)}, vary on the CPU too, so they prove nothing."


def _read_probes(files: Mapping[str, int]) -> tuple[list[Probe], Tolerance]:
    if "probes" not in files:
        return [], Tolerance()
    with os.fdopen(files["probes"], "rb", closefd=False) as file:
        return probes_from_bytes(file.read())


def _unexplained(
    cpu: ModelSession, probe: Probe, differing: dict[str, float], tolerance: Tolerance
) -> dict[str, float]:
    """Leaves out the results that change as much on the CPU: random ones, and those that rounding decides."""
    random, deadline = np.random.default_rng(0), time.monotonic() + _REPEAT_SECONDS
    for _ in range(_REPEATS):
        if not differing or time.monotonic() > deadline:
            break
        inputs = _nudged(probe.inputs(), _REDUCED_NUDGE if tolerance.is_reduced else _NUDGE, random)
        try:
            own = probe.differences(cpu.run(inputs, None), tolerance)
        except GraphferryError:
            break
        differing = {key: part for key, part in differing.items() if own.get(key, 0) < _MIN_EXPLAINED * part}
    return differing


def _nudged(value: Any, size: float, random: np.random.Generator) -> Any:
    if isinstance(value, dict):
        return {key: _nudged(item, size, random) for key, item in value.items()}
    if isinstance(value, list):
        return [_nudged(item, size, random) for item in value]
    if value is None or value.dtype.name not in FLOAT_TOLERANCES:
        return value
    # Whole numbers may be indices or counts.
    factors = np.where(value == np.round(value), 1, random.uniform(1 - size, 1 + size, value.shape))
    return np.asarray(value * factors).astype(value.dtype)
