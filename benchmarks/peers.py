"""PyTorch's two routes from a TorchScript file to ONNX."""

from __future__ import annotations

import io
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._export.converter import TS2EPConverter


def deprecated_exporter(file: bytes, example: Sequence[Tensor]) -> bytes:
    exported = io.BytesIO()
    torch.onnx.export(torch.jit.load(io.BytesIO(file)), tuple(example), exported, dynamo=False)  # type: ignore[arg-type]
    return exported.getvalue()


def ts2ep_exporter(file: bytes, example: Sequence[Tensor]) -> bytes:
    program = TS2EPConverter(torch.jit.load(io.BytesIO(file)), tuple(example)).convert()
    exported = torch.onnx.export(program, verbose=False)
    assert exported is not None
    return bytes(exported.model_proto.SerializeToString())
