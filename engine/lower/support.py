"""Lists the operators that convert to ONNX. `python -m engine.lower.support` prints docs/operators.md."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections import defaultdict

import engine.importer.torchscript.compat.kernels
import engine.lower.rules  # noqa: F401
from engine.importer.interpreter import operators
from engine.lower.tracing.registry import COMPLEX_RULES, QUANTISED_RULES, RULES, Rule
from engine.torch_private import Op, all_operators, decomposition_table, in_dispatcher, is_composite

_UNLISTED = re.compile(
    r"aten::(_[a-z].*|.*(backward|sparse|mkldnn|cudnn|miopen|fbgemm|quantiz|nested|padded|slow_conv|thnn).*"
    r"|linalg_eigvals|fractional_max_pool\dd|coalesce|to_dense|pin_memory|retains?_grad|sspaddmm|smm"
    r"|poisson|set_.*|resize_as.*|sym_.*|is_.*|stride|size|data)"
)
"""Operators left off the list: internal ones, and those that decompose to a kernel with no rule."""
_NAMESPACES = ("aten::", "quantized::", "torchvision::")
_ONLY_QUANTISED = re.compile(r"quantize|::q_|int_repr")


def is_covered(op: Op) -> bool:
    """Whether `op` has a rule or a decomposition. A decomposition may still reach an operator that has neither."""
    tables = RULES, COMPLEX_RULES, QUANTISED_RULES, decomposition_table
    if any(op in table for table in tables) or not in_dispatcher(op) or is_composite(op):
        return True
    functional = operators.functional_form(op)
    return functional is not None and functional is not op and is_covered(functional)


def family_of(rule: Rule) -> str:
    """The file or folder under `rules/` that defines the rule. Used only for headings in docs/operators.md."""
    function = inspect.unwrap(rule.function)
    return str(getattr(function, "func", function).__module__).partition(".rules.")[2].partition(".")[0]


def _families() -> dict[str, str]:
    """The family of each operator with a rule. Its rule for ordinary tensors decides, if it has several."""
    only_quantised = {op: rule for op, rule in QUANTISED_RULES.items() if _ONLY_QUANTISED.search(op.name())}
    return {operators.base_name(op): family_of(rule) for op, rule in (only_quantised | COMPLEX_RULES | RULES).items()}


def supported_operators() -> list[dict[str, str]]:
    """Every supported operator by name, with how it converts: by a `rule`, or by PyTorch's `decomposition`."""
    names = (operators.base_name(op) for op in all_operators() if is_covered(op))
    found = {name: "decomposition" for name in names if not _UNLISTED.fullmatch(name)}
    found |= dict.fromkeys(_families().keys(), "rule")
    found |= {
        name: found.get(name.removesuffix("_"), params) for name, params in found.items()
    }  # `add_` is listed like `add`
    return [{"op": name, "by": params} for name, params in sorted(found.items()) if name.startswith(_NAMESPACES)]


def page() -> str:
    families = _families()
    sections: dict[str, list[str]] = defaultdict(list)
    for name in (entry["op"] for entry in supported_operators()):
        family = families.get(name) or families.get(name.removesuffix("_"))
        title = family.replace("_", " ").capitalize() if family else "Through PyTorch's decompositions"
        sections[title].append(f"`{name.removeprefix('aten::')}`")
    parts = [
        "# Operators",
        "Generated from the rule tables by `make generated`; `GET /ops` gives the same list.",
        "A name is in `aten::` unless it says otherwise.",
        "An operator under a family has a rule of ours. The last section holds those "
        "that PyTorch rewrites into others:\n"
        "they convert when their parts do. [converting.md](converting.md#operators) lists the exceptions.",
    ]
    for title in sorted(sections, key=lambda title: (title.startswith("Through"), title)):
        parts += [f"## {title}", textwrap.fill(", ".join(sections[title]), 120)]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())  # noqa: T201
