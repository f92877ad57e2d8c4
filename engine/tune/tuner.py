"""The way in. Nothing that goes wrong here fails a conversion: the model is then served plainly."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import onnx
import onnx_ir as ir

from engine.runtimes.onnx_runtime import OnnxFiles, Session
from engine.tensors.ports import Port
from engine.tune.batching import port_obstacle, trial_obstacle
from engine.tune.rows.walk import obstacle
from engine.tune.samples import Sampler

_log = logging.getLogger("graphferry")


class Tuner:
    def __init__(self, files: OnnxFiles | None, description: Mapping[str, Any], examples: Sequence[bytes] = ()) -> None:
        self._files = files
        self._description = description
        self._examples = examples

    def batching(self) -> dict[str, Any]:
        """`possible` and `reason`. It holds for requests whose inputs all have the same, non-zero number of rows."""
        try:
            reason = self._batching_obstacle()
        except Exception:
            _log.warning("The analysis of a model's rows failed", exc_info=True)
            reason = "The graph could not be analysed."
        return {"possible": reason is None, "reason": reason or "Each row of the outputs depends on that row alone."}

    def _batching_obstacle(self) -> str | None:
        if self._files is None:
            return "The model runs on PyTorch, where its rows cannot be shown to be independent."
        inputs = self._ports("inputs")
        reason = port_obstacle(inputs, self._ports("outputs")) or obstacle(self._model, inputs)
        if reason or self._files.weights:  # a trial would load the weights of a model past 2 GB once more
            return reason
        return trial_obstacle(self._session, Sampler(inputs, self._examples))

    def _ports(self, side: str) -> list[Port]:
        return [Port.from_json(entry) for entry in self._description[side]]

    @cached_property
    def _model(self) -> ir.Model:
        assert self._files is not None
        return ir.from_proto(onnx.load_model_from_string(self._files.graph))

    @cached_property
    def _session(self) -> Session:
        assert self._files is not None
        return Session(self._files, optimise=False)
