"""Linear models and tree ensembles, whose logistic function has the same error as Sigmoid's kernel."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from engine.graph.builder import Builder
from engine.passes.corrections.registry import corrects
from engine.passes.nodes import sliced
from engine.passes.rewriter import attributes_of

_MODELS = ("LinearClassifier", "LinearRegressor", "TreeEnsembleClassifier", "TreeEnsembleRegressor")


@corrects(*(f"ai.onnx.ml::{name}" for name in _MODELS))
def logistic_apart(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """The node gives its raw scores, and a Sigmoid follows. Two classes may share one score, which is the second's."""
    how = attributes_of(node)
    if how.get("post_transform") != "LOGISTIC" or (shares_a_score := _shares_a_score(node)) is None:
        return []
    raw = ir.node(
        node.op_type, node.inputs, how | {"post_transform": "NONE"}, domain=node.domain, num_outputs=len(node.outputs)
    )
    raw.name = node.name
    b.nodes.append(raw)
    *labels, scores = raw.outputs
    scores.name, scores.dtype = b.new_name("scores"), ir.DataType.FLOAT
    if shares_a_score:
        scores = b.Mul(sliced(b, scores, 1, 1, 2), [-1.0, 1.0])
    return [*labels, b.Sigmoid(scores)]


def _shares_a_score(node: ir.Node) -> bool | None:
    """None for the forms in which the kernel does not apply the function to each score."""
    how = attributes_of(node)
    if node.op_type.endswith("Regressor"):
        return False if how.get("targets", how.get("n_targets", 1)) > 1 else None
    if node.op_type == "LinearClassifier":
        return len(how["intercepts"]) == 1 if "intercepts" in how else None
    if len(how.get("classlabels_int64s") or how.get("classlabels_strings") or ()) > 2:
        return False
    bases = how["base_values_as_tensor"].size if "base_values_as_tensor" in how else len(how.get("base_values", ()))
    if bases < 2 and set(how.get("class_ids", ())) == {0}:
        return True
    return None if bases == 1 else False
