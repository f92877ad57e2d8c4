"""The private PyTorch names that this folder uses, beside those in `engine.torch_private`."""

from __future__ import annotations

from typing import Any

import torch

_C: Any = torch._C
buffers_of, children_of = _C.BufferDict, _C.ModuleDict
compile_script, parse_schema = _C.CompilationUnit, _C.parse_schema


def is_operator(name: str) -> bool:
    return bool(_C._jit_get_schemas_for_operator(name))


def load_from_memory(file: Any, device: str) -> tuple[Any, Any]:
    unit = _C.CompilationUnit()
    return _C.import_ir_module_from_buffer(unit, file.read(), torch.device(device), {}, False), unit
