"""A real `graphferry serve` process on loopback, for benchmarks and tests."""

from __future__ import annotations

import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil

from engine.tensors.dtypes import DTYPES, Array, name_of

COMMAND = str(Path(sys.executable).with_name("graphferry"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until_up(url: str, process: subprocess.Popen[bytes], seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if httpx.get(url, trust_env=False).is_success:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.1)
    raise RuntimeError(f"{url} did not come up")


def encode(array: Array) -> dict[str, Any]:
    dtype = name_of(array.dtype)
    values = (array.astype(np.float64) if "float" in dtype else array).ravel().tolist()
    data = [json.dumps(value) if isinstance(value, float) and not np.isfinite(value) else value for value in values]
    return {"dtype": dtype, "shape": list(array.shape), "data": data}


def decode(tensor: Mapping[str, Any]) -> Array:
    data = np.array(tensor["data"], dtype=np.float64) if "float" in tensor["dtype"] else tensor["data"]
    return np.array(data, dtype=DTYPES[tensor["dtype"]]).reshape(tensor["shape"])


def npz(arrays: Sequence[Array]) -> bytes:
    file = io.BytesIO()
    np.savez(file, *arrays)
    return file.getvalue()


@dataclass
class Service:
    process: subprocess.Popen[bytes]
    client: httpx.Client
    url: str

    @property
    def grpc_address(self) -> str:
        """Of a server that was started with `--grpc-port` and a number."""
        command = psutil.Process(self.process.pid).cmdline()
        return f"127.0.0.1:{command[command.index('--grpc-port') + 1]}"

    def convert(self, model: bytes, *examples: bytes, **fields: Any) -> httpx.Response:
        files = [
            (name, (name, io.BytesIO(content)))
            for name, content in (("model", model), *(("example", e) for e in examples))
        ]
        data = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
        return self.client.post("/convert", files=files, data=data)

    def infer(self, model: Mapping[str, Any], arrays: Sequence[Array]) -> httpx.Response:
        inputs = {port["name"]: encode(array) for port, array in zip(model["inputs"], arrays, strict=True)}
        return self.client.post("/infer", json={"model": model["id"], "inputs": inputs})

    def outputs(self, model: Mapping[str, Any], arrays: Sequence[Array]) -> list[Array]:
        return [decode(tensor) for tensor in succeeded(self.infer(model, arrays))["outputs"].values()]


def succeeded(reply: httpx.Response) -> dict[str, Any]:
    if reply.status_code != httpx.codes.OK:
        raise RuntimeError(f"{reply.status_code}: {reply.text}")
    return dict(reply.json())


@contextmanager
def serving(*flags: str, data_dir: Path | None = None, ready: str = "/readyz", **popen: Any) -> Iterator[Service]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    popen.setdefault("env", {name: value for name, value in os.environ.items() if not name.startswith("GRAPHFERRY_")})
    with tempfile.TemporaryDirectory() as scratch, httpx.Client(base_url=url, timeout=900, trust_env=False) as client:
        process = subprocess.Popen(
            [COMMAND, "serve", "--port", str(port), "--data-dir", str(data_dir or scratch), *flags], **popen
        )
        try:
            wait_until_up(url + ready, process)
            yield Service(process, client, url)
        finally:
            process.terminate()
            process.wait()


def children(service: Service, *modules: str) -> list[psutil.Process]:
    """Its processes that run one of these modules."""
    found = []
    for child in psutil.Process(service.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if set(modules).intersection(child.cmdline()) else []
    return found
