"""The way in. Nothing that goes wrong here fails a conversion: the model is then served plainly."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.backends.onnxruntime.session import OnnxFiles
from engine.errors import excerpt
from engine.optimise.batchability.signature import port_obstacle
from engine.optimise.batchability.walk import obstacle, shapes_of
from engine.optimise.fusion.attention import fuse_attention
from engine.optimise.trials import Trials
from engine.tensors.ports import TensorSpec

UNANALYSED = "The graph could not be analysed."
_log = logging.getLogger("graphferry")
_LARGEST_COPIED = 256 << 20
"""Bytes. Wider layers spend nearly all their time in matrix products, so a copy would cost more and save less."""


class Optimiser:
    """`files` is None for a model that PyTorch runs. A model with a data file is never run or copied here."""

    def __init__(self, files: OnnxFiles | None, description: Mapping[str, Any], examples: Sequence[bytes] = ()) -> None:
        self._files = files
        self._description = description
        self._examples = examples

    def batching(self) -> dict[str, Any]:
        """`possible` and `reason`. It holds for requests whose inputs all have the same number of rows."""
        try:
            reason = self._batching_obstacle()
        except Exception:
            _log.warning("The analysis of a model's rows failed", exc_info=True)
            reason = UNANALYSED
        return {"possible": reason is None, "reason": reason or "Each row of the outputs depends on that row alone."}

    def served_copy(self) -> bytes | None:
        """The model rewritten for ONNX Runtime's CPU kernels, or None where that would not help or is not the same."""
        try:
            return self._served_copy()
        except Exception:
            _log.warning("A model's served copy could not be made", exc_info=True)
            return None

    def _batching_obstacle(self) -> str | None:
        if self._files is None:
            return "The model runs on PyTorch, where its rows cannot be shown to be independent."
        inputs = self._ports("inputs")
        reason = port_obstacle(inputs, self._ports("outputs")) or obstacle(self._model, inputs)
        if not reason and not self._files.weights and (output := self._trials.changed_by_merging()):
            return f"In a trial, output {excerpt(output)} changed when another row was put before it."
        return reason

    def _served_copy(self) -> bytes | None:
        inputs = self._ports("inputs")
        plain = all(port.kind == "tensor" and port.shape is not None for port in (*inputs, *self._ports("outputs")))
        if self._files is None or self._files.weights or len(self._files.graph) > _LARGEST_COPIED or not plain:
            return None
        model = self._model
        del self._model  # it is about to change
        has_softmax = any(node.op_type == "Softmax" for node in model.graph)
        if not has_softmax or not fuse_attention(model, shapes_of(model, inputs)):
            return None
        passes.RemoveUnusedNodesPass()(model)
        copy: bytes = ir.to_proto(model).SerializeToString()
        # In int8 the smallest difference may round to the next step, so the two agree only to the measured error.
        is_int8 = self._description.get("precision") == "int8"
        slack = self._description["precision_error"]["max_abs_error"] if is_int8 else 0
        return copy if self._trials.matched_by(copy, 2 * (slack or 0)) else None

    def _ports(self, side: str) -> list[TensorSpec]:
        return [TensorSpec.from_json(entry) for entry in self._description[side]]

    @cached_property
    def _model(self) -> ir.Model:
        assert self._files is not None
        return ir.from_proto(onnx.load_model_from_string(self._files.graph))

    @cached_property
    def _trials(self) -> Trials:
        assert self._files is not None
        return Trials(self._files, self._ports("inputs"), self._examples)
