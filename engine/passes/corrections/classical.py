"""Corrects linear models and tree ensembles, whose logistic transform has the same error as the Sigmoid kernel."""

from __future__ import annotations

import onnx_ir as ir

from engine.graph.builder import Builder
from engine.passes.corrections.registry import Values, corrects
from engine.passes.nodes import sliced
from engine.passes.rewriter import attributes_of

_MODELS = ("LinearClassifier", "LinearRegressor", "TreeEnsembleClassifier", "TreeEnsembleRegressor")


@corrects(*(f"ai.onnx.ml::{name}" for name in _MODELS))
def separate_logistic(b: Builder, node: ir.Node) -> Values:
    """Makes the node return raw scores, and adds a Sigmoid. A binary classifier may have only class 1's score."""
    attrs = attributes_of(node)
    if attrs.get("post_transform") != "LOGISTIC" or (shares_a_score := _shares_a_score(node)) is None:
        return []
    raw = ir.node(
        node.op_type, node.inputs, attrs | {"post_transform": "NONE"}, domain=node.domain, num_outputs=len(node.outputs)
    )
    raw.name = node.name
    b.nodes.append(raw)
    *labels, scores = raw.outputs
    scores.name, scores.dtype = b.new_name("scores"), ir.DataType.FLOAT
    if shares_a_score:
        scores = b.Mul(sliced(b, scores, 1, 1, 2), [-1.0, 1.0])
    return [*labels, b.Sigmoid(scores)]


def _shares_a_score(node: ir.Node) -> bool | None:
    """Whether two classes share one score. None if the kernel does not apply the logistic function to each score."""
    attrs = attributes_of(node)
    if node.op_type.endswith("Regressor"):
        return False if attrs.get("targets", attrs.get("n_targets", 1)) > 1 else None
    if node.op_type == "LinearClassifier":
        return len(attrs["intercepts"]) == 1 if "intercepts" in attrs else None
    if len(attrs.get("classlabels_int64s") or attrs.get("classlabels_strings") or ()) > 2:
        return False
    tensor = attrs.get("base_values_as_tensor")
    bases = len(attrs.get("base_values", ())) if tensor is None else tensor.size
    if bases < 2 and set(attrs.get("class_ids", ())) == {0}:
        return True
    return None if bases == 1 else False
