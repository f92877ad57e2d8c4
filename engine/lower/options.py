"""The options for one lowering."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from engine.importer.interface.gradient import GradientSpec
from engine.importer.ir.script import ScriptNode
from engine.lower.control_flow.lattice import AbstractValue


class Dynamism(IntEnum):
    """How much the inputs other than plain tensors may differ from the example."""

    NONE = 0
    SIZES = 1
    """Numbers, list lengths and which optional inputs are present are fixed. Tensors in a list have any size."""
    FULL = 2


@dataclass(frozen=True)
class LoweringOptions:
    opset: int
    exact_sigmoid: bool = False
    """Whether recurrent layers become loops. ONNX Runtime's gates have an absolute, not relative, error of 1e-7."""
    dynamism: Dynamism = Dynamism.FULL
    specialised: frozenset[ScriptNode] = frozenset()
    """Branches and loops on input sizes that are specialised to the example, which constrains those sizes."""
    state: Mapping[str, AbstractValue] = field(default_factory=dict)
    """The attributes that one call changes for the next, each with its abstract value after a call."""
    changed_constants: frozenset[str] = frozenset()
    """Graph constants that a call writes to. They are traced as unknown, to see whether a result depends on them."""
    gradient: GradientSpec | None = None
    """If set, the gradient model is built instead of the model itself."""
