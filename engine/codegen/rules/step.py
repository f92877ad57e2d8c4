"""The table of rules, and a node as its rule sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from engine.codegen.ir.expressions import value_of, variables
from engine.codegen.ir.indices import BATCH, ZERO, Linear
from engine.codegen.ir.tensors import Tensor
from engine.codegen.refusals import UnsupportedError


@dataclass(frozen=True)
class Step:
    node: ir.Node
    inputs: Sequence[Tensor | None]
    opset: int

    @property
    def op(self) -> str:
        return self.node.op_type

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in self.inputs if x]

    def __getitem__(self, position: int) -> Tensor:
        if not (x := self.optional(position)):
            raise UnsupportedError(f"lacks its input {position}")
        return x

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def is_used(self, output: int) -> bool:
        return any(value.uses() or value.is_graph_output() for value in self.node.outputs[output : output + 1])

    def sizes(self, name: str, position: int) -> list[Linear]:
        """A setting that is an attribute in older opsets and an input in newer ones. Empty if it is left out."""
        if not (x := self.optional(position)):
            return [ZERO + int(number) for number in self.attribute(name, ())]
        sizes = [each if (value := value_of(each)) is None else ZERO + int(value) for each in x.elements()]
        linear = [size for size in sizes if isinstance(size, Linear)]
        if x.rows or len(linear) < len(sizes) or any(a != BATCH for size in linear for a, _ in size.terms):
            source = "the batch size" if x.known and BATCH in variables(*sizes) else "data"
            raise UnsupportedError(f"works out its {name} from {source}")
        return linear

    def numbers(self, name: str, position: int) -> list[int]:
        sizes = self.sizes(name, position)
        if any(size.terms for size in sizes):
            raise UnsupportedError(f"works out its {name} from the batch size")
        return [size.offset for size in sizes]

    def axes(self, position: int, rank: int) -> list[int]:
        return [axis % max(rank, 1) for axis in self.numbers("axes", position)]

    def axis(self, default: int) -> int:
        return int(self.attribute("axis", default)) % max(self[0].rank, 1)


Rule: TypeAlias = Callable[[Step], Tensor | Sequence[Tensor]]
RULES: dict[str, Rule] = {}
POINTWISE: set[str] = set()
"""These read each element of their inputs once, in its own place."""


def rule(*ops: str, pointwise: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        POINTWISE.update(ops if pointwise else ())
        return function

    return register
