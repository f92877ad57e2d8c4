"""Converts a model to another opset."""

from __future__ import annotations

import re
from functools import cache

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.backends.onnxruntime.session import Session
from engine.convert.onnx_import.downgrade import fits_schema, rewrite_for_older_opset
from engine.convert.onnx_import.errors import NotConvertibleError
from engine.convert.onnx_import.upgrade import (
    OLDEST_OPSET,
    flatten_hardmax,
    round_up_when_shrinking,
    upgrade_to_opset_7,
)
from engine.errors import GraphferryError, summarise
from engine.graph.builder import schema_of
from engine.passes.rewriter import infer_shapes

_HIDDEN_DOMAIN = "graphferry.unchanged"
"""A temporary domain that hides nodes from onnx's version converter."""
_NEW_DEFAULTS = ("Resize", "RoiAlign", "GridSample")
"""These gained an attribute whose default differs from their old behaviour, or renamed an attribute's values."""


@cache
def served_opsets() -> range:
    """The opsets that ONNX Runtime reads, found by trial because it has no API for this."""
    for opset in range(onnx.defs.onnx_opset_version(), OLDEST_OPSET, -1):
        text = f'<ir_version: 8, opset_import: ["" : {opset}]> probe (float x) => (float y) {{ y = Neg(x) }}'
        try:
            Session(onnx.parser.parse_model(text).SerializeToString(), threads=1)
        except GraphferryError:
            continue
        return range(OLDEST_OPSET, opset + 1)
    raise RuntimeError("ONNX Runtime loads no model")


def with_opset(model: ir.Model, opset: int) -> ir.Model:
    """Returns the model at `opset`, with shapes inferred. It may modify `model`, so do not use that again."""
    if model.opset_imports[""] != opset:
        infer_shapes(model)
    if model.opset_imports[""] < OLDEST_OPSET:
        upgrade_to_opset_7(model)
    own = model.opset_imports[""]
    if own < 9 <= opset and (scans := [node for node in model.graph.all_nodes() if node.op_type == "Scan"]):
        raise NotConvertibleError(scans, "it has had no batch axis since opset 9")
    if own < 13 <= opset:
        flatten_hardmax(model)
    if own > opset:
        rewrite_for_older_opset(model, opset)
    if own != opset:
        model = _converted(model, opset)
        passes.NameFixPass()(model)
    if own == 10 < opset:
        round_up_when_shrinking(model)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return model


def lower_ir_version(model: ir.Model) -> None:
    """onnx writes its newest IR version whatever the model uses, and ONNX Runtime rejects one that it does not know."""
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
            model.opset_imports[_HIDDEN_DOMAIN] = 1
            for node in named:
                for name in node.attributes.keys() - schema_of(node.op_type, opset).attributes.keys():
                    del node.attributes[name]  # it has its default value
                node.domain = _HIDDEN_DOMAIN
    converted.opset_imports.pop(_HIDDEN_DOMAIN, None)
    for node in converted.graph.all_nodes():
        node.domain = "" if node.domain == _HIDDEN_DOMAIN else node.domain
    return converted


def _is_same(node: ir.Node, own: int, opset: int) -> bool:
    """Whether the node means the same in both opsets, as most nodes without a version converter adapter do."""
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
    return same_defaults and len(node.inputs) >= theirs.min_input and fits_schema(node, theirs, ours)
