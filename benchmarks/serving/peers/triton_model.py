"""A model for Triton's Python backend, the only one in its wheel."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as backend  # type: ignore[import-not-found]
from session import open_session  # type: ignore[import-not-found]


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        path, threads = (config["parameters"][name]["string_value"] for name in ("path", "threads"))
        self._session = open_session(path, int(threads))
        self._names = [port["name"] for port in config["input"]]

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [
            {name: backend.get_input_tensor_by_name(request, name).as_numpy() for name in self._names}
            for request in requests
        ]
        if len(feeds) == 1:
            parts = self._session.run(None, feeds[0])
        else:
            merged = {name: np.concatenate([feed[name] for feed in feeds]) for name in self._names}
            parts = np.split(self._session.run(None, merged)[0], len(feeds))  # each request has one row
        return [backend.InferenceResponse([backend.Tensor("output", part)]) for part in parts]
