"""Rewrites files from `optimize_for_mobile`, whose weights are in XNNPACK objects that this PyTorch may lack.

Such an object is saved as a tuple of its plain weights and settings, so that tuple can replace it.
"""

from __future__ import annotations

import io
import itertools
import pickletools
import zipfile
from pathlib import Path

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


def unpacked(path: Path) -> io.BytesIO:
    """The archive, with ordinary operators in place of XNNPACK's."""
    result = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(".py"):
                data = _with_functions(data.decode()).encode()
            elif name.endswith(("/data.pkl", "/constants.pkl")):
                data = _with_tuples(data)
            new.writestr(name, data)
        functions = (_FUNCTION.format(name, _TUPLE.format(types), work) for name, types, work in _CONTEXTS.values())
        new.writestr(f"{old.namelist()[0].partition('/')[0]}/code/{_OWN.replace('.', '/')}.py", "".join(functions))
    result.seek(0)
    return result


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
