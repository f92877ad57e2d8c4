"""Serves a 64-128-10 MLP at 16 connections, beside a plain FastAPI server with two workers. It needs wrk.

python -m benchmarks.throughput
"""

from __future__ import annotations

import io
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import httpx
import numpy as np
import psutil
import torch
from torch import nn

from benchmarks.service import free_port, serving, succeeded, wait_until_up

ROUNDS, SECONDS, CONNECTIONS = 5, 4, 16
FRONT_LIMIT_MB = 200


def requests_per_second(url: str, script: Path) -> float:
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{SECONDS}s", "-s", str(script), f"{url}/infer"]
    output = subprocess.check_output(command, text=True)
    if "Non-2xx" in output or "Socket errors" in output:
        raise RuntimeError(output)
    return float(re.findall(r"Requests/sec:\s+([\d.]+)", output)[0])


def main() -> None:
    warnings.simplefilter("ignore")
    mlp, x, file = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), torch.randn(1, 64), io.BytesIO()
    torch.jit.save(torch.jit.trace(mlp, x), file)
    body = {"model": "mlp", "inputs": {"input": x.tolist()}}
    with tempfile.TemporaryDirectory() as scratch, serving("--device", "cpu") as service:
        succeeded(service.convert(file.getvalue(), name="mlp"))
        model, script = Path(scratch, "model.onnx"), Path(scratch, "request.lua")
        model.write_bytes(service.client.get("/models/mlp/onnx").content)
        header = 'wrk.headers["Content-Type"] = "application/json"'
        script.write_text(f'wrk.method = "POST"\n{header}\nwrk.body = [=[{json.dumps(body)}]=]')
        port = free_port()
        plain = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "uvicorn",
                "benchmarks.plain_server:app",
                f"--port={port}",
                "--workers=2",
                "--log-level=error",
            ],
            env=os.environ | {"MODEL_PATH": str(model)},
        )
        try:
            urls = {"graphferry": service.url, "plain FastAPI": f"http://127.0.0.1:{port}"}
            wait_until_up(f"{urls['plain FastAPI']}/openapi.json", plain)
            for url in urls.values():
                answer = succeeded(httpx.post(f"{url}/infer", json=body, trust_env=False))["outputs"]["output"]
                np.testing.assert_allclose(
                    answer["data"] if isinstance(answer, dict) else answer, mlp(x).detach(), atol=1e-5
                )
            rounds = [[requests_per_second(url, script) for url in urls.values()] for _ in range(1 + ROUNDS)][1:]
        finally:
            plain.terminate()
            plain.wait()
        front_mb = psutil.Process(service.process.pid).memory_info().rss / 1e6
    ours, theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(
        f"graphferry {ours:.0f}/s, plain FastAPI {theirs:.0f}/s: {ours / theirs:.2f} times. Front process: "
        f"{front_mb:.0f} MB."
    )
    sys.exit(0 if ours > theirs and front_mb < FRONT_LIMIT_MB else "A target was missed.")


if __name__ == "__main__":
    main()
