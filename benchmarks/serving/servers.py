"""Starts each server on loopback, with metrics and telemetry off."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.serving.environments import mlserver_command, triton_packages
from benchmarks.serving.load import CONNECTIONS
from benchmarks.serving.models import Model
from engine.resources import usable_cores
from engine.store.folder import ONNX_FILE, SERVED_FILE
from engine.tensors.dtypes import Array
from tests.support.protocols import DATATYPES
from tests.support.service import free_port, serving, succeeded, wait_until_up

CORES = usable_cores()
_HOST = "127.0.0.1"
_CHECKOUT = Path(__file__).resolve().parents[2]
_PEERS = "benchmarks.serving.peers"
_MAX_ROWS = max(2, CONNECTIONS // CORES)
"""A peer's largest batch. A larger one would leave some of its workers idle."""


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    grpc_address: str = ""


@contextmanager
def graphferry(models: Sequence[Model], folder: Path, **fields: object) -> Iterator[Server]:
    """With its default settings and a gRPC port, and given only the traced files."""
    with (
        (folder / "log").open("wb") as log,
        serving("--device", "cpu", "--grpc-port", str(free_port()), data_dir=folder / "store", stderr=log) as service,
    ):
        for model in models:
            succeeded(service.convert(model.traced.read_bytes(), name=model.name, **fields))
        yield Server(service.url, service.process.pid, service.grpc_address)


def converted_files(server_folder: Path, model_id: str) -> tuple[Path, Path]:
    """What graphferry offers for download, and what its workers load."""
    (download,) = server_folder.glob(f"store/models/{model_id}/build-*/{ONNX_FILE}")
    served = download.with_name(SERVED_FILE)
    return download, served if served.exists() else download


@contextmanager
def triton(
    models: Sequence[Model], folder: Path, *, workers: int, batched: bool = False, ragged: bool = False
) -> Iterator[Server]:
    """With `ragged`, requests of different lengths share a batch, which our Python model pads."""
    packages, port, grpc_port = triton_packages(), free_port(), free_port()
    for model in models:
        version = folder / "models" / model.name / "1"
        version.mkdir(parents=True)
        for source, name in (("triton_model.py", "model.py"), ("session.py", "session.py")):
            shutil.copy(Path(__file__).with_name("peers") / source, version / name)
        (version.parent / "config.pbtxt").write_text(_triton_config(model, workers, batched, ragged))
    home = packages / "pytriton/tritonserver"
    command: list[str | Path] = [
        home / "bin/tritonserver", f"--model-repository={folder / 'models'}", "--log-info=false",
        f"--backend-directory={home / 'backends'}", f"--http-address={_HOST}", f"--http-port={port}",
        f"--grpc-address={_HOST}", f"--grpc-port={grpc_port}",
        "--allow-metrics=false", "--allow-sagemaker=false", "--allow-vertex-ai=false",
        "--disable-auto-complete-config", "--exit-timeout-secs=5",
        f"--backend-config=python,shm-region-prefix-name=benchmark{port}_",
    ]  # fmt: skip
    variables = {  # its Python ignores PYTHONPATH, and takes the environment of the first python3 on PATH
        "PATH": f"{packages.parents[2] / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}",
    }
    with running_peer(command, variables, folder, port, ["/v2/health/ready"]) as server:
        yield replace(server, grpc_address=f"{_HOST}:{grpc_port}")


def _triton_config(model: Model, workers: int, batched: bool, ragged: bool) -> str:
    def port(name: str, array: Array) -> str:
        dims = model.shape(name)[1:] if batched else model.shape(name)
        allowed = "allow_ragged_batch: true" if ragged and name != "output" else ""
        return f'{{ name: "{name}" data_type: TYPE_{DATATYPES[array.dtype.name]} dims: {dims} {allowed} }}'

    return f"""
        backend: "python"
        {f"max_batch_size: {_MAX_ROWS} dynamic_batching {{}}" if batched else ""}
        input [{", ".join(port(name, array) for name, array in model.inputs().items())}]
        output [{port("output", model.output())}]
        instance_group [{{ count: {workers} kind: KIND_CPU }}]
        parameters {{ key: "path" value {{ string_value: "{model.exported}" }} }}
        parameters {{ key: "threads" value {{ string_value: "{CORES // workers}" }} }}
    """


@contextmanager
def mlserver(models: Sequence[Model], folder: Path, *, workers: int, batched: bool = False) -> Iterator[Server]:
    """With one worker, the models run in the server's own process. Its gRPC port cannot be turned off."""
    port = free_port()
    settings = {
        "host": _HOST, "http_port": port, "grpc_port": free_port(), "metrics_endpoint": None, "debug": False,
        "gzip_enabled": False, "parallel_workers": workers if workers > 1 else 0,
    }  # fmt: skip
    (folder / "settings.json").write_text(json.dumps(settings))
    for model in models:
        entry = {
            "name": model.name,
            "implementation": f"{_PEERS}.mlserver_model.Model",
            "parameters": {"extra": {"path": str(model.exported), "threads": CORES // workers}},
            **({"max_batch_size": _MAX_ROWS, "max_batch_time": 0.01} if batched else {}),
        }
        (folder / model.name).mkdir()
        (folder / model.name / "model-settings.json").write_text(json.dumps(entry))
    ready = [f"/v2/models/{model.name}/ready" for model in models]
    with running_peer([mlserver_command(), "start", folder], {}, folder, port, ready) as server:
        yield server


@contextmanager
def fastapi(models: Sequence[Model], folder: Path) -> Iterator[Server]:
    port = free_port()
    command = [
        sys.executable, "-m", "uvicorn", f"{_PEERS}.plain_server:app", f"--host={_HOST}", f"--port={port}",
        f"--workers={CORES}", "--log-level=error", "--timeout-worker-healthcheck=120",
    ]  # fmt: skip
    paths = json.dumps({model.name: str(model.exported) for model in models})
    with running_peer(command, {"MODELS": paths}, folder, port, ["/openapi.json"]) as server:
        yield server


@contextmanager
def running_peer(
    command: Sequence[str | Path], variables: Mapping[str, str], folder: Path, port: int, ready: Sequence[str]
) -> Iterator[Server]:
    # Only what is named here, so that no variable of the user's turns on a peer's tracing or other ports.
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(_CHECKOUT), **variables}
    environment["ORT_DISABLE_TELEMETRY"] = "1"
    url = f"http://{_HOST}:{port}"
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, process_group=0)
    try:
        try:
            for path in ready:
                wait_until_up(url + path, process)
        except RuntimeError as error:
            raise RuntimeError(f"{error}:\n{(folder / 'log').read_text()}") from None
        yield Server(url, process.pid)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
