"""ONNX Runtime sessions on the CPU or on one GPU."""

from __future__ import annotations

import mmap
import time
from collections.abc import Callable, Mapping, Sequence
from threading import Event, Thread
from typing import IO, Any, NamedTuple

import numpy as np
import onnxruntime as ort

from engine.backends.base import ModelSession
from engine.backends.failures import device_failure, explain, short_message
from engine.backends.onnxruntime.cuda_provider import CUDA, load_libraries, providers
from engine.backends.onnxruntime.narrow_dtypes import NARROW_DTYPES, to_feed, wide_name, with_wide_outputs
from engine.errors import Code, GraphferryError, OutOfMemoryError
from engine.sandbox.limits import current_settings
from engine.sandbox.threads import affordable_threads, has_room
from engine.tensors.ports import Datum

DATA_FILE = "model.onnx.data"
"""The name by which a graph refers to its external data file."""
_FATAL_ONLY = 4
# Neg(Conv(x, x)) on one float32, at opset 13. Workers do not import onnx. On a GPU, cuDNN runs the Conv, and Neg is one
# of ONNX Runtime's own kernels, which are compiled for fewer kinds of GPU.
_SMALLEST_MODEL = bytes.fromhex(
    "08083a5b0a0f0a01780a01781201632204436f6e760a0b0a016312017922034e65671201675a1b0a017812160a14080112100a0208010a"
    "0208010a0208010a020801621b0a017912160a14080112100a0208010a0208010a0208010a02080142040a00100d"
)

ort.set_default_logger_severity(_FATAL_ONLY)  # errors reach the caller as exceptions


class OnnxFiles(NamedTuple):
    graph: bytes
    weights: IO[bytes] | None = None
    """The data file of a model that is too large for one ONNX file."""
    release_weights: bool = False
    """Whether to free the weights' pages after each run, since a converter holds other copies of the model."""


class Session(ModelSession):
    """`device` is `cpu` or `cuda:N`. `threads=0` takes as many as a converter may use. `cuda` has provider options."""

    def __init__(
        self,
        model: OnnxFiles | bytes,
        device: str = "cpu",
        threads: int = 0,
        *,
        optimise: bool = True,
        configure: Callable[[Any], None] | None = None,
        cuda: Mapping[str, object] | None = None,
    ) -> None:
        files = OnnxFiles(model) if isinstance(model, bytes) else model
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads = threads or affordable_threads(current_settings.get())
        # Idle threads would otherwise spin, on cores that other workers need.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if device == "cpu":  # that kernel takes about five times as long as the two that it replaces
            options.add_session_config_entry("optimization.disable_specified_optimizers", "SkipLayerNormFusion")
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._weights = None if files.weights is None else _map_weights(files.weights, files.graph, options)
        if configure:
            configure(options)
        graph, self._narrow = with_wide_outputs(files.graph)
        if threads > 1 and not has_room(threads, len(graph)):
            raise OutOfMemoryError("The model and its threads do not fit in memory. Raise --process-memory-mb.")
        try:
            self.native = ort.InferenceSession(graph, options, providers(device, **cuda or {}), enable_fallback=False)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise device_failure(error, device) or GraphferryError(
                Code.INVALID_MODEL, f"ONNX Runtime cannot load the graph on {device}: {short_message(str(error))}."
            ) from None
        self.native._model_bytes = None  # it keeps them only to rebuild the session with other providers
        self._releases_weights, self._threads = files.release_weights, threads
        self.run_options = ort.RunOptions()
        self._release_weights()  # pages that were only copied, as to a GPU, need not stay
        self.device = device if CUDA in self.native.get_providers() else "cpu"
        """Where it really runs: ONNX Runtime moves to the CPU without an error."""
        outputs = self.native.get_outputs()
        self.outputs = [output.name for output in outputs[: len(outputs) - len(self._narrow)]]
        self._plain = all(
            port.type.startswith("tensor(") and port.type[7:-1] not in NARROW_DTYPES.values()
            for port in (*self.native.get_inputs(), *outputs)
        )
        self.binds = self._plain and not any("string" in output.type for output in outputs)
        """Whether its inputs and outputs can be bound to buffers."""
        self.binds_outputs = not self._narrow and all(
            output.type.startswith("tensor(") and "string" not in output.type for output in outputs
        )

    def interrupt(self) -> None:
        """Makes the current run fail before its next node."""
        interrupted, self.run_options = self.run_options, ort.RunOptions()
        interrupted.terminate = True

    def run_within(self, seconds: float, inputs: Mapping[str, Datum]) -> dict[str, Datum]:
        """Runs the model, but fails once it has used `seconds` of CPU time per thread, so the load does not matter."""
        options, ended = ort.RunOptions(), Event()
        deadline = time.process_time() + seconds * self._threads

        def watch() -> None:
            while (left := deadline - time.process_time()) > 0:
                if ended.wait(left / self._threads + 0.01):
                    return
            options.terminate = True

        watcher = Thread(target=watch)
        watcher.start()
        try:
            return self.run(inputs, None, options)
        finally:
            ended.set()
            watcher.join()

    def run(
        self, inputs: Mapping[str, Datum], outputs: Sequence[str] | None = None, options: Any = None
    ) -> dict[str, Datum]:
        names = outputs or self.outputs
        try:
            results = (self.native.run if self._plain else self._run_any)(names, inputs, options or self.run_options)
        except Exception as error:
            raise explain(error, self.device) from None
        if self._releases_weights:
            self._release_weights()
        return dict(zip(names, results, strict=True))

    def _release_weights(self) -> None:
        if self._weights:
            self._weights.madvise(mmap.MADV_DONTNEED)

    def _run_any(self, names: Sequence[str], inputs: Mapping[str, Datum], options: Any) -> list[Datum]:
        feed = {name: _to_feed(value) for name, value in inputs.items() if value is not None}
        values = self.native.run([wide_name(name) if name in self._narrow else name for name in names], feed, options)
        return [
            value.astype(self._narrow[name]) if name in self._narrow else _to_datum(value)
            for name, value in zip(names, values, strict=True)
        ]


def _map_weights(file: IO[bytes], graph: bytes, options: Any) -> mmap.mmap:
    """Kernels read the mapped file itself, so all sessions share one copy of it. It must outlive the session."""
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    options.add_external_initializers_from_files_in_memory([DATA_FILE], [mapped], [len(mapped)])
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    # Prepacking makes a private copy of each matrix. Only MatMulNBits needs it, or it dequantises on every call.
    options.add_session_config_entry("session.disable_prepacking", "0" if b"MatMulNBits" in graph else "1")
    return mapped


def check_device(device: str) -> None:
    """Runs a small model on `device`, or raises the reason why that cannot be done."""
    try:
        if device != "cpu" and CUDA not in ort.get_available_providers():
            reason = "this build of ONNX Runtime has no CUDA provider; install onnxruntime-gpu"
        elif (session := Session(_SMALLEST_MODEL, device, 1)).device != device:
            reason = f"ONNX Runtime cannot start its CUDA provider, which needs CUDA 13 and cuDNN 9. {load_libraries()}"
        elif not np.array_equal(session.run({"x": np.full((1, 1, 1, 1), 3, np.float32)})["y"], [[[[-9]]]]):  # type: ignore[arg-type]
            reason = "it gave a wrong answer for a test model. This build of ONNX Runtime may have no kernels for it"
        else:
            return
    except GraphferryError as error:
        reason = error.detail.partition(". Check the input")[0]
    raise GraphferryError(Code.DEVICE_UNAVAILABLE, f"{device} cannot be used: {reason.rstrip('. ')}.")


def _to_feed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item.item() for key, item in value.items()}
    return to_feed(value) if isinstance(value, np.ndarray) else value


def _to_datum(value: Any) -> Datum:
    if isinstance(value, list):
        return [_to_datum(item) for item in value]
    if isinstance(value, dict):
        return {key: _to_datum(item) for key, item in value.items()}
    if value is None or isinstance(value, np.ndarray):
        return value
    return np.array(value, dtype={float: np.float32, str: object}.get(type(value)))
