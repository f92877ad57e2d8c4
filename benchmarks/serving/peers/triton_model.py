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
        elif len({feed[self._names[0]].shape for feed in feeds}) > 1:
            parts = self._run_padded(feeds)
        else:
            merged = {name: np.concatenate([feed[name] for feed in feeds]) for name in self._names}
            parts = np.split(self._session.run(None, merged)[0], len(feeds))  # each request has one row
        return [backend.InferenceResponse([backend.Tensor("output", part)]) for part in parts]

    def _run_padded(self, feeds: list[dict[str, Any]]) -> list[Any]:
        """For texts of different lengths, whose ids and masks are both padded with zeros."""
        lengths = [feed[self._names[0]].shape[1] for feed in feeds]
        merged = {name: np.zeros((len(feeds), max(lengths)), np.int64) for name in self._names}
        for row, feed in enumerate(feeds):
            for name, array in feed.items():
                merged[name][row, : lengths[row]] = array[0]
        output = self._session.run(None, merged)[0]
        return [output[row : row + 1, :length] for row, length in enumerate(lengths)]
