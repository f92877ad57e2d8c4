"""Runs the batchability analysis and builds the fused graph. If either fails, the model is served without it."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.backends.onnxruntime.session import OnnxFiles
from engine.backends.state import StatePlan
from engine.errors import excerpt
from engine.optimise.batchability.sequences import sequence_axes
from engine.optimise.batchability.walk import shapes_of, signature_reason, unbatchable_reason
from engine.optimise.fusion.attention import fuse_attention
from engine.optimise.trials import Trials
from engine.tensors.ports import TensorSpec

UNANALYSED = "The graph could not be analysed."
_log = logging.getLogger("graphferry")
_MAX_FUSED_BYTES = 256 << 20
"""The largest graph to fuse, in bytes. Wider layers are dominated by matrix products, so fusion gains little."""


class Optimiser:
    """`files` is None for a model that PyTorch runs. A model with a data file is never run or copied here."""

    def __init__(self, files: OnnxFiles | None, description: Mapping[str, Any], examples: Sequence[bytes] = ()) -> None:
        self._files = files
        self._description = description
        self._examples = examples

    def batching(self) -> dict[str, Any]:
        """The verdict, as `possible` and `reason`. It covers requests whose inputs all have the same batch size."""
        try:
            reason = self._unbatchable_reason()
        except Exception:
            _log.warning("The batchability analysis of a model failed", exc_info=True)
            reason = UNANALYSED
        return {"possible": reason is None, "reason": reason or "Each row of the outputs depends on that row alone."}

    def sequence_axes(self) -> dict[str, Any]:
        """The fields of its `StatePlan` that let requests of different sequences be merged. Empty if unproved."""
        plan = StatePlan.of(self._description)
        return sequence_axes(self._model, plan, self._specs("outputs")) if plan else {}

    def fused_graph(self) -> bytes | None:
        """The fused graph for ONNX Runtime's CPU kernels. None if nothing can be fused, or if the results differ."""
        try:
            return self._fuse()
        except Exception:
            _log.warning("A model's fused graph could not be built", exc_info=True)
            return None

    def _unbatchable_reason(self) -> str | None:
        if self._files is None:
            return "The model runs on PyTorch, where its rows cannot be shown to be independent."
        inputs = self._specs("inputs")
        reason = signature_reason(inputs, self._specs("outputs")) or unbatchable_reason(self._model, inputs)
        if not reason and not self._files.weights and (output := self._trials.changed_by_merging()):
            return f"In a trial, output {excerpt(output)} changed when another row was put before it."
        return reason

    def _fuse(self) -> bytes | None:
        inputs = self._specs("inputs")
        plain = all(spec.kind == "tensor" and spec.shape is not None for spec in (*inputs, *self._specs("outputs")))
        if self._files is None or self._files.weights or len(self._files.graph) > _MAX_FUSED_BYTES or not plain:
            return None
        model = self._model
        del self._model  # fusion modifies it, so it must not stay cached
        has_softmax = any(node.op_type == "Softmax" for node in model.graph)
        if not has_softmax or not fuse_attention(model, shapes_of(model, inputs)):
            return None
        passes.RemoveUnusedNodesPass()(model)
        fused: bytes = ir.to_proto(model).SerializeToString()
        # In int8 the smallest difference may round to the next level, so the two agree only to the measured error.
        is_int8 = self._description.get("precision") == "int8"
        slack = self._description["precision_error"]["max_abs_error"] if is_int8 else 0
        return fused if self._trials.matched_by(fused, 2 * (slack or 0)) else None

    def _specs(self, side: str) -> list[TensorSpec]:
        return [TensorSpec.from_json(entry) for entry in self._description[side]]

    @cached_property
    def _model(self) -> ir.Model:
        assert self._files is not None
        return ir.from_proto(onnx.load_model_from_string(self._files.graph))

    @cached_property
    def _trials(self) -> Trials:
        assert self._files is not None
        return Trials(self._files, self._specs("inputs"), self._examples)
