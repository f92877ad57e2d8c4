"""Models and a pool from `engine` alone, for the benchmark and for tests/gpu. Neither needs the HTTP side."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import torch

from engine.backends.base import BACKENDS, SessionConfig
from engine.backends.onnxruntime.cuda_session import CudaSession
from engine.backends.onnxruntime.session import check_device
from engine.backends.pytorch.cuda_session import CudaTorchSession
from engine.convert.gpu_files import write_gpu_files
from engine.convert.pipeline import convert
from engine.devices import count_gpus
from engine.errors import GraphferryError
from engine.optimise.optimiser import Optimiser
from engine.options import Options
from engine.pool.pool import Pool, WorkerHandle
from engine.scheduler.types import Servable
from engine.scheduler.workers import WorkerSpec
from engine.settings import EngineSettings
from engine.store.folder import CUDA_FILE, DESCRIPTION_FILE, ONNX_FILE, PROBES_FILE, SERVED_FILE
from engine.tensors.dtypes import Array

RUNTIMES = tuple(name for name, backend in BACKENDS.items() if not backend.hosted_by)
_FILES = {
    "description": DESCRIPTION_FILE, "graph": ONNX_FILE, "served": SERVED_FILE, "cuda": CUDA_FILE, "probes": PROBES_FILE,
}  # fmt: skip


@cache
def unsupported_reason(runtime: str, device: str) -> str | None:
    """Why this runtime cannot use the device, or None if it can."""
    try:
        if device != "cpu":
            count_gpus()
        if runtime == "onnxruntime":
            check_device(device)
    except GraphferryError as error:
        return error.detail
    if runtime == "torch" and device != "cpu" and not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} cannot use CUDA."
    return None


@dataclass(frozen=True)
class Built:
    servable: Servable
    description: dict[str, Any]

    def feed(self, tensors: Sequence[torch.Tensor]) -> dict[str, Array]:
        return {port["name"]: x.numpy() for port, x in zip(self.description["inputs"], tensors, strict=False)}

    def session(self, device: str) -> CudaSession | CudaTorchSession:
        """What a GPU's worker opens, in this process."""
        model, config = self.servable, SessionConfig(device, 1, self.servable.tf32, self.servable.batchable)
        with Path(model.files.get("graph") or model.files["source"]).open("rb") as file:
            if model.runtime == "torch":
                return CudaTorchSession(file, self.description, config)
            corrected = io.BytesIO(Path(model.files["cuda"]).read_bytes()) if "cuda" in model.files else None
            return CudaSession(file, None, config, corrected)


def build(source: Path, example: Sequence[torch.Tensor], runtime: str, precision: Any = None) -> Built:
    """Converts a TorchScript file, and writes what its worker needs beside it."""
    arrays = io.BytesIO()
    np.savez(arrays, *(tensor.numpy() for tensor in example))
    options = Options(runtime="torch" if runtime == "torch" else None, precision=precision)
    converted = convert(source, options, [arrays.getvalue()])
    description = converted.description | {"runtime": runtime, "source": {"format": "torchscript"}}
    optimiser = Optimiser(converted.onnx, description, [arrays.getvalue()])
    batchable = optimiser.batching()["possible"]
    (folder := Path(f"{source}.{runtime}.{precision}")).mkdir(exist_ok=True)
    (folder / DESCRIPTION_FILE).write_bytes(orjson.dumps(description))
    if converted.onnx:
        (folder / ONNX_FILE).write_bytes(converted.onnx.graph)
        if fused := optimiser.fused_graph():
            (folder / SERVED_FILE).write_bytes(fused)
    write_gpu_files(folder, source, converted.example, is_private=False)
    paths, backend = {"source": source} | {role: folder / name for role, name in _FILES.items()}, BACKENDS[runtime]
    roles = (role for role in (*backend.files, *backend.optional_files) if role in paths and paths[role].exists())
    files = {role: str(paths[role]) for role in roles}
    servable = Servable(str(folder), runtime, files, source.stat().st_size, batchable, tf32=precision == "tf32")
    return Built(servable, description)


class _PoolOn(Pool):
    """PyTorch's workers use the GPU even where this ONNX Runtime cannot."""

    def __init__(self, device: str, threads: int, **settings: Any) -> None:
        super().__init__(EngineSettings("cpu" if unsupported_reason("onnxruntime", device) else device, 1, **settings))
        self._for_pytorch = WorkerSpec(device, threads, "torch")

    def _create_on_demand(self, runtime: str, taken: Counter[str]) -> WorkerHandle:
        return self._create_worker(self._for_pytorch)


@asynccontextmanager
async def pool_on(device: str, threads: int = 1, **settings: Any) -> AsyncIterator[Pool]:
    """With one worker for each runtime."""
    pool = _PoolOn(device, threads, **settings)
    await pool.start()
    try:
        yield pool
    finally:
        await pool.stop()
