"""Moves a model to another opset."""

from __future__ import annotations

import re
from functools import cache

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.backends.onnxruntime.session import Session
from engine.convert.onnx_import.newer import fits, write_out_newer
from engine.convert.onnx_import.older import OLDEST_OPSET, flatten_hardmax, modernise, round_up_when_shrinking
from engine.convert.onnx_import.refusals import NotConvertibleError
from engine.errors import GraphferryError, summarise
from engine.graph.builder import schema_of
from engine.passes.rewriter import infer_shapes

_ASIDE = "graphferry.unchanged"
"""A domain for the nodes that the version converter is not to touch."""
_NEW_DEFAULTS = ("Resize", "RoiAlign", "GridSample")
"""These gained an attribute whose default is not what they did before, or renamed an attribute's values."""


@cache
def served_opsets() -> range:
    """Those that ONNX Runtime reads. It has no call that tells."""
    for opset in range(onnx.defs.onnx_opset_version(), OLDEST_OPSET, -1):
        text = f'<ir_version: 8, opset_import: ["" : {opset}]> probe (float x) => (float y) {{ y = Neg(x) }}'
        try:
            Session(onnx.parser.parse_model(text).SerializeToString(), threads=1)
        except GraphferryError:
            continue
        return range(OLDEST_OPSET, opset + 1)
    raise RuntimeError("ONNX Runtime loads no model")


def with_opset(model: ir.Model, opset: int) -> ir.Model:
    """With shapes inferred. `model` may be changed, and is not to be used again."""
    if model.opset_imports[""] != opset:
        infer_shapes(model)
    if model.opset_imports[""] < OLDEST_OPSET:
        modernise(model)
    own = model.opset_imports[""]
    if own < 9 <= opset and (scans := [node for node in model.graph.all_nodes() if node.op_type == "Scan"]):
        raise NotConvertibleError(scans, "it has had no batch axis since opset 9")
    if own < 13 <= opset:
        flatten_hardmax(model)
    if own > opset:
        write_out_newer(model, opset)
    if own != opset:
        model = _converted(model, opset)
        passes.NameFixPass()(model)
    if own == 10 < opset:
        round_up_when_shrinking(model)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return model


def lower_ir_version(model: ir.Model) -> None:
    """onnx writes its newest whatever the model uses, and ONNX Runtime refuses one that it does not know."""
    imports = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    needed = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    model.ir_version = max(needed, min(model.ir_version, 10))


def _converted(model: ir.Model, opset: int) -> ir.Model:
    own = model.opset_imports[""]
    while True:
        try:
            converted = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
            break
        except Exception as error:  # the converter's exceptions share no base class
            reason = summarise(error).rpartition("failed: ")[2]
            standard = [node for node in model.graph.all_nodes() if not node.domain]
            named = [node for node in standard if re.search(rf"\b{node.op_type}\b", reason)]
            if not named or not reason.startswith("No Adapter") or not all(_is_same(n, own, opset) for n in named):
                changed = [node for node in standard if not _is_same(node, own, opset)]
                raise NotConvertibleError(named or changed or standard, reason) from None
            model.opset_imports[_ASIDE] = 1
            for node in named:
                for name in node.attributes.keys() - schema_of(node.op_type, opset).attributes.keys():
                    del node.attributes[name]  # it has its default value
                node.domain = _ASIDE
    converted.opset_imports.pop(_ASIDE, None)
    for node in converted.graph.all_nodes():
        node.domain = "" if node.domain == _ASIDE else node.domain
    return converted


def _is_same(node: ir.Node, own: int, opset: int) -> bool:
    """Whether the node means the same in both opsets, as most do for which the converter has no adapter."""
    if not onnx.defs.has(node.op_type, opset) or not onnx.defs.has(node.op_type, own):
        return False
    theirs, ours = schema_of(node.op_type, opset), schema_of(node.op_type, own)
    if node.op_type in _NEW_DEFAULTS and theirs.since_version != ours.since_version:
        return False
    same_defaults = all(
        name in node.attributes
        or (name in ours.attributes and ours.attributes[name].default_value == attribute.default_value)
        for name, attribute in theirs.attributes.items()
    )
    return same_defaults and len(node.inputs) >= theirs.min_input and fits(node, theirs, ours)
