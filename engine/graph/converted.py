"""The result of a conversion: the ONNX files and their description."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from engine.backends.onnxruntime.session import OnnxFiles


@dataclass(frozen=True)
class Converted:
    onnx: OnnxFiles | None
    """None for a model that PyTorch is to run."""
    description: dict[str, Any]
    """`inputs`, `outputs`, `constraints`, `graph`, `verification` and `warnings`, as the API returns them."""
    openvino: bytes | None = None
    """For a bfloat16 model that OpenVINO is to run: its `PartitionedModel`."""
    example: dict[str, Any] | None = None
    """For a PyTorch file: the inputs that it was traced with, by name. They may be a one-step caller's own."""

    @property
    def runtime(self) -> str:
        return "openvino" if self.openvino else "onnxruntime" if self.onnx else "torch"
