"""Opens a TorchScript archive."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch

from engine.errors import Code, GraphferryError, summarise
from engine.torch_private import load_script


def load(path: Path, device: str = "cpu") -> tuple[Any, Any]:
    """The module, on `device`, and the compilation unit that holds the functions that its graphs call."""
    try:
        return load_script(str(path), device)
    except (RuntimeError, ValueError, IndexError) as error:
        raise _unreadable(error) from None


def _unreadable(error: Exception) -> GraphferryError:
    if unknown := re.search(r"Unknown (?:builtin op|type name):? '?([\w.:]+\w)", str(error)):
        return GraphferryError(
            Code.UNSUPPORTED_OP,
            f"The model needs {unknown[1]}, which is not part of PyTorch {torch.__version__.partition('+')[0]}. "
            "Replace it with built-in operators and save the model again.",
            unsupported=[{"op": unknown[1], "count": 1, "module": "", "source": ""}],
        )
    return GraphferryError(
        Code.INVALID_MODEL,
        f"The file is a TorchScript archive, but PyTorch cannot load it: {summarise(error)}. "
        "Copy it again, or save it again with torch.jit.save(model, path).",
    )
