"""Whether this machine can compute in bfloat16. It imports no framework."""

from __future__ import annotations

from functools import cache
from importlib import metadata
from typing import NamedTuple

from engine.backends.onnxruntime.optimised_cache import cpu_features

_INSTRUCTIONS = {"amx_bf16": "AMX", "avx512_bf16": "AVX-512 BF16"}
"""By their flags in /proc/cpuinfo, in OpenVINO's order of preference."""


class Machine(NamedTuple):
    """What selects the kernels. An error that was measured on one machine holds only for an equal one."""

    instructions: str | None
    openvino: str | None
    """The installed version."""

    @property
    def obstacle(self) -> str | None:
        if not self.instructions:
            return "this CPU has neither AVX-512 BF16 nor AMX"
        if not self.openvino:
            return "OpenVINO is not installed (in graphferry's checkout, run: pip install '.[openvino]')"
        return None

    def __str__(self) -> str:
        if not self.instructions:
            return "no bfloat16 instructions"
        return f"{self.instructions}, " + (f"OpenVINO {self.openvino}" if self.openvino else "no OpenVINO")


def instructions() -> str | None:
    return next((name for flag, name in _INSTRUCTIONS.items() if flag in (cpu_features() or ())), None)


@cache
def this_machine() -> Machine:
    return Machine(instructions(), next((each.version for each in metadata.distributions(name="openvino")), None))
