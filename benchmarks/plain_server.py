"""The server that one would write by hand: FastAPI, pydantic and ONNX Runtime, for the file in MODEL_PATH."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel

from engine.runtimes.onnx_runtime import Session

app = FastAPI()
session = Session(Path(os.environ["MODEL_PATH"]).read_bytes(), threads=1)


class Request(BaseModel):
    inputs: dict[str, list[list[float]]]


class Reply(BaseModel):
    outputs: dict[str, list[list[float]]]


@app.post("/infer")
async def infer(request: Request) -> Reply:
    """It is `async` because that is the faster form for a model this small: no thread hand-over."""
    results = session.run({name: np.array(rows, np.float32) for name, rows in request.inputs.items()})
    return Reply(outputs={name: np.asarray(value).tolist() for name, value in results.items()})
