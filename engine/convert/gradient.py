"""A PyTorch program to the ONNX model of its gradient."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from engine.convert.to_onnx import convert_program
from engine.errors import Code, GraphferryError
from engine.graph.converted import Converted
from engine.importer.interface.gradient import Wanted
from engine.importer.interface.interface import Interface
from engine.importer.unsupported import listed


def convert_gradient(interface: Interface, opset: int, wanted: Mapping[str, Any]) -> Converted:
    """`wanted` is `Options.gradient`."""
    try:
        return convert_program(interface, opset, Wanted(**wanted))
    except GraphferryError as error:
        if error.code != Code.UNSUPPORTED_OP:
            raise
        raise GraphferryError(
            error.code,
            f"The gradient cannot be taken through {listed(error.extra['unsupported'])}. Rewrite those parts with "
            "other operators, detach what goes into them, or leave out the 'inputs' or 'outputs' that need them.",
            **error.extra,
        ) from None
