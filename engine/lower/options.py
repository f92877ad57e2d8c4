"""The choices that a trace is made with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from engine.importer.interface.gradient import Wanted
from engine.importer.ir.script import Node
from engine.lower.control_flow.lattice import Form


class Specialisation(IntEnum):
    """How far the inputs other than plain tensors may differ from the example."""

    NONE = 0
    SIZES = 1
    """Numbers, the lengths of lists and which inputs are given are fixed. The tensors of a list have any size."""
    FULL = 2


@dataclass(frozen=True)
class LoweringOptions:
    opset: int
    exact_sigmoid: bool = False
    """Whether recurrent layers become loops. The gates of ONNX Runtime's own are exact to 1e-7, but not relatively."""
    freedom: Specialisation = Specialisation.FULL
    resolved: frozenset[Node] = frozenset()
    """Branches and loops on the inputs' sizes that go the example's way, which restricts those sizes."""
    state: Mapping[str, Form] = field(default_factory=dict)
    """The attributes that one call leaves for the next, each with the form that a call leaves in it."""
    changed_constants: frozenset[str] = frozenset()
    """Constants of the graph that a call writes to. They are traced as unknown, to see whether that matters."""
    gradient: Wanted | None = None
    """Makes it the model's gradient model."""
