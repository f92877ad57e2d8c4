"""A worker whose backend fails as a GPU's does. Its one model doubles `x`, and tells which process ran it."""

import os

import numpy as np

from engine.backends.base import ModelSession
from engine.errors import DeviceLostError, OutOfMemoryError
from engine.worker.loop import serve


class FaultySession(ModelSession):
    def __init__(self, files, settings):
        self.device = settings.device

    def run(self, inputs, outputs):
        x = inputs["x"]
        if (x < 0).any():
            raise DeviceLostError("device-side assert triggered")
        if len(x) > 4:
            raise OutOfMemoryError("out of memory")
        return {"y": 2 * x, "pid": np.full(len(x), os.getpid())}


if __name__ == "__main__":
    serve(FaultySession)
