"""The embedding server that one would write by hand, with FastAPI and fastembed."""

from __future__ import annotations

import os
from base64 import b64encode

import orjson
from fastapi import FastAPI, Response
from fastembed import TextEmbedding
from pydantic import BaseModel

app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False})
model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", threads=1, specific_model_path=os.environ["MODEL"])


class Request(BaseModel):
    input: list[str]


@app.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    """It is `async` because that is the faster form. Texts are sorted by length, so that a batch has little padding."""
    order = sorted(range(len(request.input)), key=lambda index: len(request.input[index]))
    vectors = model.embed([request.input[index] for index in order], batch_size=int(os.environ["BATCH_SIZE"]))
    data = [
        {"object": "embedding", "index": index, "embedding": b64encode(vector.astype("<f4").tobytes()).decode()}
        for index, vector in sorted(zip(order, vectors, strict=True), key=lambda pair: pair[0])
    ]
    return Response(orjson.dumps({"object": "list", "data": data}), media_type="application/json")
