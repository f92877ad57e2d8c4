"""The three forms of a request, and reading the answer to each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np
import orjson

from engine.tensors.dtypes import Array

NATIVE, V2_JSON, V2_BINARY = "/infer JSON", "/v2 JSON", "/v2 binary"
DATATYPES = {"float32": "FP32", "int64": "INT64"}
_HEADER_LENGTH = "Inference-Header-Content-Length"
_JSON = {"Content-Type": "application/json"}


@dataclass(frozen=True)
class Request:
    url: str
    headers: dict[str, str]
    body: bytes

    def send(self, client: httpx.Client) -> Array:
        return self.read(self.post(client))

    def post(self, client: httpx.Client) -> httpx.Response:
        return client.post(self.url, headers=self.headers, content=self.body)

    def read(self, reply: httpx.Response) -> Array:
        """Gives the one output, which is float32."""
        if reply.status_code != httpx.codes.OK:
            raise RuntimeError(f"{self.url} answered {reply.status_code}: {reply.text[:500]}")
        length = int(reply.headers.get(_HEADER_LENGTH, len(reply.content)))
        outputs = orjson.loads(reply.content[:length])["outputs"]
        (output,) = outputs.values() if isinstance(outputs, dict) else outputs
        data = output["data"] if "data" in output else np.frombuffer(reply.content, np.float32, offset=length)
        return np.array(data, np.float32).reshape(output["shape"])


def request(form: str, base: str, model: str, inputs: Mapping[str, Array]) -> Request:
    if form == NATIVE:
        return Request(f"{base}/infer", _JSON, _dumps({"model": model, "inputs": dict(inputs)}))
    url = f"{base}/v2/models/{model}/infer"
    entries = [
        {"name": name, "shape": array.shape, "datatype": DATATYPES[array.dtype.name]}
        | ({"data": array.ravel()} if form == V2_JSON else {"parameters": {"binary_data_size": array.nbytes}})
        for name, array in inputs.items()
    ]
    if form == V2_JSON:
        return Request(url, _JSON, _dumps({"inputs": entries}))
    header = _dumps({"inputs": entries, "parameters": {"binary_data_output": True}})
    return Request(url, {_HEADER_LENGTH: str(len(header))}, header + b"".join(map(np.ndarray.tobytes, inputs.values())))


def _dumps(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
