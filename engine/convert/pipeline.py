"""The way in."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from engine.convert.for_pytorch import describe_for_pytorch
from engine.convert.formats.detect import detect_format
from engine.convert.gradient import convert_gradient
from engine.convert.onnx_import.convert import convert_onnx
from engine.convert.stages import Stage, enter
from engine.convert.to_onnx import convert_program
from engine.errors import Code, GraphferryError
from engine.graph.converted import Converted
from engine.importer.interface.discovery import discover
from engine.importer.interface.interface import Interface
from engine.importer.opening import open_script
from engine.options import DEFAULT_OPSET, OPSETS, Options
from engine.precision.reduce import at_precision

_ONLY_PYTORCH_CAN = (Code.UNSUPPORTED_OP, Code.VERIFICATION_FAILED, Code.SHAPE_NOT_DYNAMIC)


def convert(path: Path, options: Options | None = None, examples: Sequence[bytes] = ()) -> Converted:
    """Converts the file in this process. Loading a TorchScript file runs its code."""
    options = options or Options()
    enter(Stage.RECOGNISE)
    if (file_format := detect_format(path)) == "onnx":
        if options.method or options.runtime == "torch":
            field = "'method'" if options.method else "runtime=torch"
            raise GraphferryError(Code.BAD_REQUEST, f"{field} is for PyTorch's files, and this is ONNX. Leave it out.")
        enter(Stage.LOWER)
        return at_precision(convert_onnx(path, options, examples), options.precision, examples)
    opset = DEFAULT_OPSET if options.opset is None else options.opset
    if opset not in OPSETS:
        raise GraphferryError(Code.BAD_REQUEST, f"'opset' must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset}.")
    enter(Stage.EXPORT)
    interface = discover(open_script(path, file_format, options.method), options.signature, examples)
    if options.gradient:
        enter(Stage.LOWER)
        return convert_gradient(interface, opset, options.gradient)
    return at_precision(_for_runtime(interface, options, opset), options.precision, examples, interface)


def _for_runtime(interface: Interface, options: Options, opset: int) -> Converted:
    if options.runtime == "torch":
        return describe_for_pytorch(interface)
    enter(Stage.LOWER)
    try:
        return convert_program(interface, opset)
    except GraphferryError as error:
        if options.runtime != "auto" or error.code not in _ONLY_PYTORCH_CAN:
            raise
        if options.precision not in (None, "tf32"):
            error.detail += f" PyTorch could run it, but not in {options.precision}: leave 'precision' out for that."
            error.args = (error.detail,)
            raise
        return describe_for_pytorch(interface, error)
