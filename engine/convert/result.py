"""What a conversion gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Converted:
    onnx: bytes
    description: dict[str, Any]
    """`inputs`, `outputs`, `constraints`, `graph`, `verification` and `warnings`, as the API gives them."""
