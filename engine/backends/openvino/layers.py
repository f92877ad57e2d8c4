"""One graph, compiled by OpenVINO. Only this module imports OpenVINO, and only in a converter or a worker."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from engine.backends.openvino.parts import Part
from engine.tensors.dtypes import Array

_NEVER_IMPORTED = ("openvino_telemetry", "openvino.tools")
"""`import openvino` would import its conversion tools, which send usage statistics. It works without them."""
MAX_MAGNITUDE = 1e19
"""The product of two such numbers still fits in float32."""


class UnsuitedError(Exception):
    """A tensor is empty, or has values on which OpenVINO differs from ONNX: its Relu and MaxPool drop a NaN."""


@cache
def core() -> Any:
    sys.modules.update(dict.fromkeys(_NEVER_IMPORTED))  # type: ignore[arg-type]  # None makes an import fail
    return import_module("openvino").Core()


class CompiledLayers:
    """`precision` is `bf16` or `f32`. Without the instructions for bfloat16, OpenVINO computes in float32."""

    def __init__(self, part: Part, threads: int, precision: str) -> None:
        self._inputs, self._outputs, self._masks = part.inputs, part.outputs, part.masks
        config = {
            "INFERENCE_PRECISION_HINT": precision,
            "NUM_STREAMS": "1",  # the pool runs requests side by side, on several workers
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # every worker would choose the same cores
            "ENABLE_HYPER_THREADING": True,  # the pool counts logical cores
        }
        self._compiled = core().compile_model(core().read_model(part.graph), "CPU", config)
        self._request = self._compiled.create_infer_request()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        if not all(_is_ordinary(inputs[name], is_mask=name in self._masks) for name in self._inputs):
            raise UnsuitedError
        # ONNX Runtime gives int64 as C's long long, which OpenVINO does not recognise.
        arrays = [inputs[name].view(inputs[name].dtype.name) for name in self._inputs]
        # Results are copied, since the next run may start while they are being sent.
        results = self._request.infer(arrays, share_inputs=True).to_tuple()
        if not all(map(_is_ordinary, results)):
            raise UnsuitedError
        return dict(zip(self._outputs, results, strict=True))

    def interrupt(self) -> None:
        """Makes the current run fail before its next node. On one thread OpenVINO ignores it, so the watchdog acts."""
        self._request.cancel()


def _is_ordinary(array: Array, *, is_mask: bool = False) -> bool:
    """Whether it has elements, and none is NaN or so large that a product could overflow.

    A mask may hide all but one key of each query.
    """
    if not array.size or array.dtype != np.float32:
        return bool(array.size)
    if is_mask and array.ndim:
        array = array.max(-1)
    return bool(array.min() > -MAX_MAGNITUDE and array.max() < MAX_MAGNITUDE)
