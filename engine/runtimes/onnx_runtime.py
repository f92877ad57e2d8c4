"""ONNX Runtime sessions on the CPU or on one GPU."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from threading import Timer
from typing import IO, Any, NamedTuple

import numpy as np
import onnxruntime as ort

from engine.errors import Code, GraphferryError, summarise
from engine.runtimes.failures import explain
from engine.runtimes.narrow_dtypes import NARROW_DTYPES, to_feed, wide_name, with_wide_outputs
from engine.tensors.ports import Datum

DATA_FILE = "model.onnx.data"
"""What a graph calls its data file."""
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4
# One Neg node on a float32 scalar, at opset 13. Workers do not import onnx, so it is spelled out.
_SMALLEST_MODEL = bytes.fromhex(
    "08083a2a0a0b0a017812017922034e65671201675a0b0a017812060a0408011200620b0a017912060a040801120042040a00100d"
)

ort.set_default_logger_severity(_FATAL_ONLY)  # errors reach the caller as exceptions


class OnnxFiles(NamedTuple):
    graph: bytes
    weights: IO[bytes] | None = None
    """The data file of a model that is too large for one ONNX file."""
    on_trial: bool = False
    """The weights leave memory after each run. A converter holds PyTorch's copy too, and may have two sessions."""


class Session:
    """`device` is `cpu` or `cuda:N`. With `threads=0`, ONNX Runtime takes every core."""

    def __init__(
        self,
        model: OnnxFiles | bytes,
        device: str = "cpu",
        threads: int = 0,
        *,
        optimise: bool = True,
        configure: Callable[[Any], None] | None = None,
    ) -> None:
        files = OnnxFiles(model) if isinstance(model, bytes) else model
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads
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
        try:
            self._session = ort.InferenceSession(graph, options, _providers(device), enable_fallback=False)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise GraphferryError(
                Code.INVALID_MODEL, f"ONNX Runtime cannot load the graph on {device}: {summarise(error)}."
            ) from None
        self._session._model_bytes = None  # it keeps them only to rebuild the session with other providers
        self._on_trial = files.on_trial
        self._release_weights()  # pages that were only copied, as to a GPU, need not stay
        self.device = device if _CUDA in self._session.get_providers() else "cpu"
        """Where it really runs: ONNX Runtime moves to the CPU without an error."""
        outputs = self._session.get_outputs()
        self._outputs = [output.name for output in outputs[: len(outputs) - len(self._narrow)]]
        self._plain = all(
            port.type.startswith("tensor(") and port.type[7:-1] not in NARROW_DTYPES.values()
            for port in (*self._session.get_inputs(), *outputs)
        )

    def run_within(self, seconds: float, inputs: Mapping[str, Datum]) -> dict[str, Datum]:
        """Fails where a loop has not ended by then."""
        options = ort.RunOptions()
        timer = Timer(seconds, setattr, (options, "terminate", True))
        timer.start()
        try:
            return self.run(inputs, None, options)
        finally:
            timer.cancel()
            timer.join()

    def run(
        self, inputs: Mapping[str, Datum], outputs: Sequence[str] | None = None, options: Any = None
    ) -> dict[str, Datum]:
        names = outputs or self._outputs
        try:
            results = (self._session.run if self._plain else self._run_any)(names, inputs, options)
        except Exception as error:
            raise explain(error) from None
        if self._on_trial:
            self._release_weights()
        return dict(zip(names, results, strict=True))

    def _release_weights(self) -> None:
        if self._weights:
            self._weights.madvise(mmap.MADV_DONTNEED)

    def _run_any(self, names: Sequence[str], inputs: Mapping[str, Datum], options: Any) -> list[Datum]:
        feed = {name: _to_feed(value) for name, value in inputs.items() if value is not None}
        values = self._session.run([wide_name(name) if name in self._narrow else name for name in names], feed, options)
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


def _providers(device: str) -> list[Any]:
    if device == "cpu":
        return [_CPU]
    _load_cuda_libraries()
    # TF32 changes answers, and the exhaustive convolution search stalls each new shape.
    options = {"device_id": device.partition(":")[2], "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
    return [(_CUDA, options), _CPU]


@cache
def _load_cuda_libraries() -> str:
    """Loads CUDA and cuDNN from the wheels that come with PyTorch, and gives ONNX Runtime's complaints."""
    with redirect_stdout(StringIO()) as complaints:
        ort.preload_dlls()
    return " ".join(complaints.getvalue().split())[:400]


def prove(device: str) -> None:
    """Runs a small model on `device`, or raises the reason why that cannot be done."""
    try:
        if device != "cpu" and _CUDA not in ort.get_available_providers():
            reason = "this build of ONNX Runtime has no CUDA provider; install onnxruntime-gpu"
        elif (session := Session(_SMALLEST_MODEL, device, 1)).device != device:
            reason = (
                "ONNX Runtime cannot start its CUDA provider, which needs CUDA 13 and cuDNN 9. "
                f"{_load_cuda_libraries()}"
            )
        else:
            session.run({"x": np.ones((), np.float32)})
            return
    except GraphferryError as error:
        reason = error.detail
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
