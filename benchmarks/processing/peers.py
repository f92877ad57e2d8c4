"""Infinity and FastAPI with fastembed, each in an environment of its own, on loopback and offline."""

from __future__ import annotations

import io
import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks.processing.models import ONNX
from benchmarks.serving.environments import installed
from benchmarks.serving.servers import CORES, running_peer
from engine.tensors.dtypes import Array
from tests.support.service import free_port

INFINITY, FASTEMBED, SENTENCE_TRANSFORMERS = "infinity-emb==0.0.78", "fastembed==0.10.0", "sentence-transformers==3.4.1"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
_ENCODE = """
import json, sys, numpy, sentence_transformers
model = sentence_transformers.SentenceTransformer(sys.argv[1], device="cpu")
numpy.save(sys.stdout.buffer, model.encode(json.load(sys.stdin), batch_size=4))
"""
_OPTIMISE = """
import sys
from optimum.onnxruntime import OptimizationConfig, ORTOptimizer
optimiser = ORTOptimizer.from_pretrained(sys.argv[1], [sys.argv[2]])
optimiser.optimize(OptimizationConfig(optimization_level=99), sys.argv[3])
"""


def _infinity_programs() -> Path:
    """Infinity reports its start to PostHog by default. So its `server` extra is spelt out, without that package."""
    torch = f"torch=={metadata.version('torch').partition('+')[0]}"
    server = ["click<8.2", "fastapi", "orjson", "prometheus-fastapi-instrumentator", "rich<14", "typer<0.13"]
    engines = [torch, SENTENCE_TRANSFORMERS, "optimum-onnx==0.1.0"]
    return installed("infinity", ["--no-compile", INFINITY, *engines, *server, "uvicorn[standard]<0.33"]) / "bin"


def _link(folder: Path, *paths: Path) -> None:
    for path in paths:
        (folder / path.name).symlink_to(path)


def _optimised(model: Path) -> Path:
    """The graph that Infinity means to serve. Its own call of Optimum's optimiser fails since Optimum 2."""
    programs = _infinity_programs()
    file = programs.parent / "optimised" / "model_optimized.onnx"
    if not file.exists():
        subprocess.run(
            [programs / "python", "-c", _OPTIMISE, model, ONNX, file.parent], env=os.environ | _OFFLINE, check=True
        )
    return file


def reference_embeddings(model: Path, texts: Sequence[str]) -> Array:
    """From sentence-transformers, which Infinity's environment has."""
    command: list[str | Path] = [_infinity_programs() / "python", "-c", _ENCODE, model]
    output = subprocess.check_output(command, input=json.dumps(texts).encode(), env=os.environ | _OFFLINE)
    return np.asarray(np.load(io.BytesIO(output)))


@contextmanager
def infinity(model: Path, folder: Path, *, engine: str, batch_size: int) -> Iterator[str]:
    """It runs in a folder of links to the model's files, since it finds a local ONNX file only by a relative path."""
    port = free_port()
    _link(folder, *model.glob("*.json"), model / "1_Pooling", model / "model.safetensors")
    if engine == "optimum":
        (folder / "model.onnx").symlink_to(_optimised(model))
    command: list[str | Path] = [
        _infinity_programs() / "infinity_emb", "v2", "--model-id=.", "--served-model-name=minilm",
        f"--engine={engine}", f"--batch-size={batch_size}", "--device=cpu", "--dtype=float32", "--pooling-method=mean",
        "--no-model-warmup", "--no-trust-remote-code", "--no-bettertransformer", "--url-prefix=/v1",
        "--onnx-disable-optimize", "--host=127.0.0.1", f"--port={port}", "--log-level=error",
    ]  # fmt: skip
    with running_peer(command, _OFFLINE | {"INFINITY_ANONYMOUS_USAGE_STATS": "0"}, folder, port, ["/health"]) as server:
        yield server.url


@contextmanager
def fastembed(model: Path, folder: Path, *, batch_size: int) -> Iterator[str]:
    """One process with one thread for each core."""
    port = free_port()
    _link(folder, *model.glob("*.json"), model / ONNX)
    fastapi = f"fastapi=={metadata.version('fastapi')}"
    command: list[str | Path] = [
        installed("fastembed", ["--no-compile", FASTEMBED, fastapi, "orjson", "uvicorn[standard]"]) / "bin/uvicorn",
        "benchmarks.processing.fastembed_server:app", "--host=127.0.0.1", f"--port={port}", f"--workers={CORES}",
        "--log-level=error", "--timeout-worker-healthcheck=120",
    ]  # fmt: skip
    variables = _OFFLINE | {"MODEL": str(folder), "BATCH_SIZE": str(batch_size), "TOKENIZERS_PARALLELISM": "false"}
    with running_peer(command, variables, folder, port, ["/openapi.json"]) as server:
        yield server.url
