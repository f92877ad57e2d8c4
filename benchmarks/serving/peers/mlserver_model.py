"""A runtime for MLServer."""

from __future__ import annotations

from typing import Any

from mlserver import MLModel  # type: ignore[import-not-found]
from mlserver.codecs import NumpyCodec  # type: ignore[import-not-found]
from mlserver.types import InferenceResponse  # type: ignore[import-not-found]

from benchmarks.serving.peers.session import open_session


class Model(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        self._session = open_session(**self.settings.parameters.extra)
        return True

    async def predict(self, payload: Any) -> Any:
        (output,) = self._session.run(None, {entry.name: NumpyCodec.decode_input(entry) for entry in payload.inputs})
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("output", output)])
