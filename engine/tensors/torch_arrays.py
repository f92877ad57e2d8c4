"""Converts tensors and dtypes between PyTorch, NumPy and ONNX."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import torch

from engine.tensors.dtypes import DTYPES, Array

TORCH_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in DTYPES if name == "bfloat16" or DTYPES[name].type.__module__ == "numpy"
    if name != "string"
}  # fmt: skip
_TO_ONNX = {dtype: ir.DataType.from_numpy(DTYPES[name]) for name, dtype in TORCH_DTYPES.items()}
_FROM_ONNX = {onnx: dtype for dtype, onnx in _TO_ONNX.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def onnx_dtype(dtype: torch.dtype) -> ir.DataType:
    return _TO_ONNX[dtype]


def torch_dtype(dtype: ir.DataType) -> torch.dtype:
    return _FROM_ONNX[dtype]


def dequantised(tensor: torch.Tensor) -> torch.Tensor:
    """ONNX has no tensor with a scale of its own, so a quantised tensor is represented by its float32 values."""
    return tensor.dequantize() if tensor.is_quantized else tensor


def to_array(tensor: torch.Tensor) -> Array:
    """A view with the tensor's own strides, so that a transposed weight is not held twice."""
    tensor = dequantised(tensor).detach().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(DTYPES["bfloat16"])
    return tensor.numpy()


def to_tensor(array: Array) -> torch.Tensor:
    copy = np.array(array, order="C")
    if array.dtype == DTYPES["bfloat16"]:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)
