"""The registry of rules, and what a rule is given: a node with the lazy tensors of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from engine.codegen.ir.expressions import value_of, variables
from engine.codegen.ir.indices import BATCH, ZERO, Linear
from engine.codegen.ir.tensors import LazyTensor
from engine.codegen.refusals import NoCppFormError
from engine.passes.rewriter import NodeContext, Rewrites


class CodegenContext(NodeContext[LazyTensor]):
    @property
    def tensors(self) -> list[LazyTensor]:
        return [x for x in self.inputs if x]

    def __getitem__(self, position: int) -> LazyTensor:
        if not (x := self.optional(position)):
            raise NoCppFormError(f"lacks its input {position}")
        return x

    def is_used(self, output: int) -> bool:
        return any(value.uses() or value.is_graph_output() for value in self.node.outputs[output : output + 1])

    def sizes(self, name: str, position: int) -> list[Linear]:
        """The integers of an input, or of the attribute that older opsets have in its place. Empty if omitted."""
        if not (x := self.optional(position)):
            return [ZERO + int(number) for number in self.attribute(name, ())]
        sizes = [each if (value := value_of(each)) is None else ZERO + int(value) for each in x.elements()]
        linear = [size for size in sizes if isinstance(size, Linear)]
        if x.rows or len(linear) < len(sizes) or any(a != BATCH for size in linear for a, _ in size.terms):
            source = "the batch size" if x.known and BATCH in variables(*sizes) else "data"
            raise NoCppFormError(f"works out its {name} from {source}")
        return linear

    def numbers(self, name: str, position: int) -> list[int]:
        sizes = self.sizes(name, position)
        if any(size.terms for size in sizes):
            raise NoCppFormError(f"works out its {name} from the batch size")
        return [size.offset for size in sizes]

    def axes(self, position: int, rank: int) -> list[int]:
        return [axis % max(rank, 1) for axis in self.numbers("axes", position)]

    def axis(self, default: int) -> int:
        return int(self.attribute("axis", default)) % max(self[0].rank, 1)


Rule: TypeAlias = Callable[[CodegenContext], LazyTensor | Sequence[LazyTensor]]
RULES = Rewrites()
rule: Callable[..., Callable[[Rule], Rule]] = RULES.of
POINTWISE: set[str] = set()
"""The element-wise operators, which read each element of their inputs once."""


def pointwise_rule(*ops: str) -> Callable[[Rule], Rule]:
    POINTWISE.update(ops)
    return rule(*ops)
