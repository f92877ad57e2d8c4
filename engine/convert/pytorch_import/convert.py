"""The converter for TorchScript and .pt2 files: to ONNX, to an ONNX gradient model, or for the PyTorch runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from engine.backends.pytorch.session import as_datum
from engine.convert.pytorch_import.restrictions import fixed_text
from engine.convert.pytorch_import.to_onnx import lower_and_verify
from engine.convert.pytorch_import.torch_runtime import describe_for_pytorch
from engine.convert.stages import Stage, enter
from engine.errors import Code, GraphferryError
from engine.graph.converted import Converted
from engine.importer.interface.discovery import discover
from engine.importer.interface.gradient import GradientSpec
from engine.importer.interface.interface import Interface
from engine.importer.opening import open_script
from engine.importer.unsupported import listed
from engine.options import DEFAULT_OPSET, OPSETS, Options
from engine.precision.reduce import at_precision
from engine.torch_private import tree_map

_FALL_BACK_TO_PYTORCH = (Code.UNSUPPORTED_OP, Code.VERIFICATION_FAILED, Code.SHAPE_NOT_DYNAMIC)


def convert_pytorch(path: Path, file_format: str, options: Options, examples: Sequence[bytes]) -> Converted:
    opset = DEFAULT_OPSET if options.opset is None else options.opset
    if opset not in OPSETS:
        raise GraphferryError(Code.BAD_REQUEST, f"'opset' must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset}.")
    enter(Stage.IMPORT)
    script = open_script(path, file_format, options.method)
    any_text = file_format == "torchscript" and (options.runtime == "torch" or options.may_fall_back)
    with script.blaming_missing_operators():
        interface = discover(script, options.signature, examples, any_text=any_text)
    if options.gradient:
        converted = _gradient_model(interface, opset, GradientSpec(**options.gradient))
    else:
        converted = at_precision(_forward_model(interface, opset, options), options.precision, examples, interface)
    return replace(converted, example=tree_map(as_datum, interface.by_name(interface.examples[0])))


def _forward_model(interface: Interface, opset: int, options: Options) -> Converted:
    if options.runtime == "torch":
        return describe_for_pytorch(interface)
    if options.may_fall_back and (cause := fixed_text(interface)):
        return describe_for_pytorch(interface, cause)
    try:
        converted = lower_and_verify(interface, opset)
    except GraphferryError as error:
        if options.runtime != "auto" or error.code not in _FALL_BACK_TO_PYTORCH:
            raise
        if not options.may_fall_back:
            error.detail += f" PyTorch could run it, but not in {options.precision}: leave 'precision' out for that."
            error.args = (error.detail,)
            raise
        return describe_for_pytorch(interface, error.detail)
    if options.may_fall_back and (cause := converted.description.get("restriction")):
        return describe_for_pytorch(interface, cause)
    return converted


def _gradient_model(interface: Interface, opset: int, wanted: GradientSpec) -> Converted:
    try:
        return lower_and_verify(interface, opset, wanted)
    except GraphferryError as error:
        if error.code != Code.UNSUPPORTED_OP:
            raise
        raise GraphferryError(
            error.code,
            f"The gradient cannot be taken through {listed(error.extra['unsupported'])}. Rewrite those parts with "
            "other operators, detach what goes into them, or leave out the 'inputs' or 'outputs' that need them.",
            **error.extra,
        ) from None
