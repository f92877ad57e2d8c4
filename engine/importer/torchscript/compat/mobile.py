"""Rewrites files from `optimize_for_mobile`, whose weights are in XNNPACK objects that this PyTorch may lack.

Such an object is saved as a tuple of its plain weights and settings, so that tuple can replace it.
"""

from __future__ import annotations

import itertools
import pickletools

_CLASSES = "__torch__.torch.classes.xnnpack"
_OWN = "__torch__.xnn"
"""The same length as `ops.prepacked`, so that the archive's source offsets stay valid."""
_SIZES = "List[int], "
_CONTEXTS = {
    "LinearOpContext": ("linear", "", "linear(x, c[0], c[1])"),
    "Conv2dOpContext": ("conv2d", _SIZES * 3 + "int, ", "conv2d(x, c[0], c[1], c[2], c[3], c[4], c[5])"),
    "TransposeConv2dOpContext": (
        "conv2d_transpose",
        _SIZES * 4 + "int, ",
        "conv_transpose2d(x, c[0], c[1], c[2], c[3], c[4], c[6], c[5])",
    ),
}
"""For each class: its operator's name, the types of its settings, and the equivalent call."""
_TUPLE = "Tuple[Tensor, Optional[Tensor], {}Optional[number], Optional[number]]"
_FUNCTION = """
def {}_clamp_run(x: Tensor, c: {}) -> Tensor:
  y = torch.{}
  low = c[-2]
  high = c[-1]
  if low is not None:
    y = torch.clamp_min(y, low)
  if high is not None:
    y = torch.clamp_max(y, high)
  return y
"""
ADDED_RECORDS = {
    f"code/{_OWN.replace('.', '/')}.py": "".join(
        _FUNCTION.format(name, _TUPLE.format(types), work) for name, types, work in _CONTEXTS.values()
    )
}


def unpacked(name: str, data: bytes) -> bytes:
    """A record of the archive, with ordinary operators in place of XNNPACK's."""
    if name.endswith(".py"):
        return _with_functions(data.decode()).encode()
    return _with_tuples(data) if name.endswith(("/data.pkl", "/constants.pkl")) else data


def is_replaced(name: str) -> bool:
    return name.startswith("torch.classes.xnnpack.") or (name.startswith("prepacked::") and name.endswith("_run"))


def _with_functions(code: str) -> str:
    for name, (_, types, _) in _CONTEXTS.items():
        code = code.replace(f"{_CLASSES}.{name}", _TUPLE.format(types))
    return code.replace("ops.prepacked.", f"{_OWN}.")


def _with_tuples(pickled: bytes) -> bytes:
    """Removes the pickle opcodes that wrap each state tuple in an XNNPACK object. Nothing is unpickled."""
    instructions = [*pickletools.genops(pickled), (None, None, len(pickled))]
    kept, remembered = [], set()
    naming = building = False
    for (code, argument, start), (_, _, end) in itertools.pairwise(instructions):
        name = code.name if code else ""
        if (name == "GLOBAL" and str(argument).startswith(_CLASSES)) or ("GET" in name and argument in remembered):
            naming = True
        elif naming:  # up to NEWOBJ, which makes the empty object
            if "PUT" in name:
                remembered.add(argument)
            naming, building = name != "NEWOBJ", True
        elif building and name == "BUILD":
            building = False
        else:
            kept.append(pickled[start:end])
    return b"".join(kept)
