"""Which operators have a way to ONNX."""

from __future__ import annotations

import engine.lower.rules  # noqa: F401
from engine.export import operators
from engine.lower.table import COMPLEX_RULES, RULES
from engine.torch_private import Op, all_operators, decomposition_table, in_dispatcher, is_composite


def is_covered(op: Op) -> bool:
    """Whether a rule or a decomposition takes `op`. A decomposition may still reach an operator that has neither."""
    if op in RULES or op in COMPLEX_RULES or op in decomposition_table or not in_dispatcher(op) or is_composite(op):
        return True
    functional = operators.functional_form(op)
    return functional is not None and functional is not op and is_covered(functional)


def listing() -> list[dict[str, str]]:
    """Every supported operator by name, with how it converts: by a `rule`, or by PyTorch's `decomposition`."""
    found = {operators.base_name(op): "decomposition" for op in all_operators() if is_covered(op)}
    found |= {operators.base_name(op): "rule" for op in (*RULES, *COMPLEX_RULES)}
    return [{"op": name, "by": how} for name, how in sorted(found.items()) if name.startswith("aten::")]
