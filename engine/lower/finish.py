"""The last steps for every ONNX model, converted or uploaded."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.errors import Code, GraphferryError
from engine.lower.legalise.rewrite import legalise
from engine.runtimes.onnx_runtime import OnnxFiles

_PROTOBUF_LIMIT = 2**31 - 2**24


def finish(model: ir.Model, *, exact_halves: bool) -> list[dict[str, str]]:
    """Makes the model one that ONNX Runtime has kernels for, and gives the warnings that this causes."""
    changed, narrowed = legalise(model, exact_halves)
    if changed:
        passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    if not narrowed:
        return []
    detail = (
        f"ONNX Runtime has no kernel for {', '.join(narrowed)} at this model's precision, "
        "so it computes with fewer digits."
    )
    return [{"code": "precision_reduced", "detail": detail}]


def serialise(model: ir.Model) -> OnnxFiles:
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    if size > _PROTOBUF_LIMIT:
        raise GraphferryError(
            Code.TOO_LARGE,
            f"The model's weights take {size / 2**30:.1f} GiB, and one ONNX file holds less than 2 GiB. "
            "Save it in half precision, or split it.",
        )
    return OnnxFiles(ir.to_proto(model).SerializeToString())
