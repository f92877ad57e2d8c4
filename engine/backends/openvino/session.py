"""The session of a bfloat16 model. Whatever OpenVINO cannot answer goes to the float32 graph, on ONNX Runtime."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine.backends.base import ModelSession, SessionConfig
from engine.backends.failures import CheckFailedError
from engine.backends.onnxruntime.session import Session
from engine.backends.openvino.layers import CompiledLayers
from engine.backends.openvino.machine import this_machine
from engine.backends.openvino.parts import PartitionedModel
from engine.errors import Code, GraphferryError, summarise
from engine.tensors.ports import Datum

log = logging.getLogger("graphferry")
Opener = Callable[[dict[str, int], SessionConfig], ModelSession]


def open_openvino(files: dict[str, int], config: SessionConfig, open_float32: Opener) -> ModelSession:
    """A GPU gets the float32 graph, as does a machine of another kind than the one that checked the model."""
    if config.device == "cpu":
        try:
            with os.fdopen(files["openvino"], "rb", closefd=False) as file:
                model = PartitionedModel.read(file, str(this_machine()))
            if model:
                return OpenVinoSession(PartsSession(model, config.threads), files, config, open_float32)
        except Exception as error:  # OpenVINO raises RuntimeError for every cause
            log.warning("A bfloat16 model runs in float32, since OpenVINO did not load it: %s", summarise(error))
    return open_float32(files, config)


class PartsSession:
    """Runs a model's parts in turn."""

    def __init__(self, model: PartitionedModel, threads: int, precision: str = "bf16") -> None:
        self._outputs = model.outputs
        self._steps: list[tuple[list[str], CompiledLayers | Session]] = []
        for part in model.parts:
            if part.on_openvino:
                self._steps.append((part.inputs, CompiledLayers(part, threads, precision)))
            else:
                session = Session(part.graph, threads=threads if part.is_costly else 1, configure=_without_arena)
                self._steps.append((part.inputs, session))

    def run(self, inputs: Mapping[str, Datum], outputs: Sequence[str] | None = None) -> dict[str, Datum]:
        values = dict(inputs)
        for position, (names, step) in enumerate(self._steps):
            try:
                values |= step.run({name: values[name] for name in names})
            except CheckFailedError as error:
                if position:  # it judged rounded values, so the float32 graph must decide
                    raise RuntimeError(error.detail) from None
                raise
        return {name: values[name] for name in outputs or self._outputs}

    def interrupt(self) -> None:
        for _, step in self._steps:
            step.interrupt()


def _without_arena(options: Any) -> None:
    options.enable_cpu_mem_arena = False  # it would keep the memory of the largest request


class OpenVinoSession(ModelSession):
    """The float32 graph is loaded when the first request needs it. It gives the answer, or the refusal."""

    device = "cpu"

    def __init__(self, parts: PartsSession, files: dict[str, int], config: SessionConfig, open_float32: Opener) -> None:
        self._parts, self._config, self._open_float32 = parts, config, open_float32
        self._files = {role: os.dup(descriptor) for role, descriptor in files.items() if role != "openvino"}
        for descriptor in self._files.values():
            weakref.finalize(self, os.close, descriptor)
        self._float32: ModelSession | None = None
        self._is_interrupted = False

    def run(self, inputs: Mapping[str, Datum], outputs: Sequence[str] | None) -> dict[str, Datum]:
        self._is_interrupted = False
        try:
            return self._parts.run(inputs, outputs)
        except CheckFailedError:
            raise
        except Exception:
            if self._is_interrupted:
                raise GraphferryError(Code.MODEL_FAILED, "The run was cancelled.") from None
        if self._float32 is None:
            for descriptor in self._files.values():  # an earlier attempt may have read them, and run out of memory
                os.lseek(descriptor, 0, os.SEEK_SET)
            self._float32 = self._open_float32(self._files, self._config)
        return self._float32.run(inputs, outputs)

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._parts.interrupt()
        if self._float32:
            self._float32.interrupt()
