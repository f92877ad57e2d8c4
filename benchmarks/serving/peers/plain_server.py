"""The server that one would write by hand: FastAPI, pydantic and ONNX Runtime, for the files that MODELS names."""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.serving.peers.session import open_session

_DTYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}

app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False})
sessions = {name: open_session(path, threads=1) for name, path in json.loads(os.environ["MODELS"]).items()}
dtypes = {name: {port.name: _DTYPES[port.type] for port in each.get_inputs()} for name, each in sessions.items()}


class Request(BaseModel):
    model: str
    inputs: dict[str, list[Any]]


class Tensor(BaseModel):
    shape: list[int]
    data: list[Any]


class Reply(BaseModel):
    outputs: dict[str, Tensor]


@app.post("/infer")
async def infer(request: Request) -> Reply:
    """It is `async` because that is the faster form: no thread hand-over."""
    feed = {name: np.array(rows, dtypes[request.model][name]) for name, rows in request.inputs.items()}
    (output,) = sessions[request.model].run(None, feed)
    return Reply(outputs={"output": Tensor(shape=output.shape, data=output.tolist())})
