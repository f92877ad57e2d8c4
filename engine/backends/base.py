"""The interface between the pool and an inference engine, and the table of engines. It imports no framework.

To add an engine, add a line to `BACKENDS` and write the worker module that the line names. That module passes
`engine.worker.loop.serve` a function that opens a `ModelSession`, and optionally one that checks the device.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from engine.tensors.ports import Datum


@dataclass(frozen=True)
class Backend:
    """What the server must know of an engine in order to start its workers and schedule models on them."""

    title: str
    """The engine's name in messages."""
    triton_names: tuple[str, str]
    """The `platform` and `backend` that `/v2` reports."""
    worker_module: str
    """The program that its worker processes run."""
    files: tuple[str, ...]
    """The roles of the files that it needs from a build. `engine/store/reader.py` maps roles to paths."""
    optional_files: tuple[str, ...] = ()
    """The roles that it also gets if the build has them."""
    forkserver_module: str | None = None
    """If set, workers are forked from this program, which saves each of them a slow import."""
    hosted_by: str | None = None
    """If set, it has no workers of its own: those of that runtime also open its sessions."""
    supports_gpu: bool = True
    one_model_per_process: bool = False
    """Whether each model gets a worker of its own, which exits when the model is unloaded."""
    base_cpu_memory: int = 1 << 18
    base_gpu_memory: int = 1 << 18
    """Bytes that a loaded model costs on its device besides its weights, including a process of its own."""

    @property
    def runs_onnx(self) -> bool:
        return "graph" in self.files

    def slots(self, needs_transfer: bool) -> int:
        """A second execution slot lets another model overtake a slow run, or overlaps copying with computing."""
        return 1 if self.one_model_per_process and not needs_transfer else 2


DEFAULT_RUNTIME = "onnxruntime"
"""Its workers start with the pool and are replaced when they exit. Other backends' workers start on demand."""

BACKENDS = {
    "onnxruntime": Backend(
        "ONNX Runtime",
        ("onnxruntime_onnx", "onnxruntime"),
        "engine.worker.onnx_worker",
        ("graph",),
        ("weights", "served", "prepared", "prepared_folder", "cuda", "probes"),
    ),
    "openvino": Backend(
        "OpenVINO",
        ("openvino", "openvino"),
        "engine.worker.onnx_worker",
        ("graph", "openvino"),
        ("served", "prepared", "prepared_folder", "cuda", "probes"),
        hosted_by=DEFAULT_RUNTIME,  # which runs the checks, and the requests that must stay in float32
    ),
    "torch": Backend(
        "PyTorch",
        ("pytorch_libtorch", "pytorch"),
        "engine.worker.torch_worker",
        ("source", "description"),
        ("probes",),
        forkserver_module="engine.worker.torch_forkserver",
        one_model_per_process=True,
        base_cpu_memory=64 << 20,  # what a worker does not share with the forkserver
        base_gpu_memory=250 << 20,  # an estimate of a CUDA context
    ),
}
"""By the value of a model's `runtime` field."""


class SessionConfig(NamedTuple):
    """How a worker is to run one model."""

    device: str = "cpu"
    """`cpu` or `cuda:N`."""
    threads: int = 0
    tf32: bool = False
    independent_rows: bool = False
    """Whether padding rows may be added along axis 0 of every input, and dropped from every output."""
    repeatable: bool = False
    """Whether every call must use the same kernels, which rules out CUDA graphs."""
    ragged: bool = False
    """Whether a run on the CPU may be a ragged batch, whose inputs are lists with a tensor for each request."""
    has_stages: bool = False
    """Whether the requests of a ragged batch share its linear layers."""
    state: str = ""
    """The JSON of its `StatePlan`, if it has state."""
    gpu_memory: int | None = None
    """The worker's limit on GPU memory, in bytes."""


class ModelSession(Protocol):
    """A model that an engine has loaded, inside a worker."""

    device: str
    """Where it really runs, which may be the CPU even if a GPU was asked for."""

    def stage(self, inputs: Mapping[str, Datum], /) -> Mapping[str, Datum]:
        """Prepares the inputs for the device. The other execution slot may be running this session meanwhile."""
        return inputs

    def run(self, inputs: Mapping[str, Datum], outputs: Sequence[str] | None, /) -> dict[str, Datum]: ...

    def run_keeping(
        self, inputs: Mapping[str, Any], outputs: Sequence[str], kept: Sequence[str], /
    ) -> tuple[dict[str, Datum], dict[str, Any]]:
        """Also gives the outputs in `kept`, to be inputs of later runs. Those may stay on the device, in any type that
        has `shape` and `nbytes`. No run may write to them."""
        results = self.run(inputs, [*dict.fromkeys((*outputs, *kept))])
        return {name: results[name] for name in outputs}, {name: results[name] for name in kept}

    def interrupt(self) -> None:
        """From another thread, makes the current run fail soon. If the engine cannot, the watchdog ends the worker."""
        return
