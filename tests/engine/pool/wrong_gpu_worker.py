"""A worker whose GPU is the CPU with faults. An output's name says what goes wrong with it, and `cuda:1` never starts."""

from importlib import import_module
from threading import Event

import numpy as np

from engine.backends.base import ModelSession
from engine.backends.failures import explain
from engine.errors import Code, GraphferryError
from engine.worker import device_check
from engine.worker.loop import serve

FACTORS = {"wrong": 1.1, "rounded": 1.004, "close": 1.00002}
ERRORS = {"unsupported": "no kernel image is available", "lost": "an illegal memory access was encountered", "large": "CUDA failure 2: out of memory"}  # fmt: skip
culprit_loaded, culprit_runs = Event(), Event()


class WrongGpuSession(ModelSession):
    def __init__(self, session, device):
        self._session, self.device = session, device

    def run(self, inputs, outputs):
        results = self._session.run(inputs, outputs)
        if "culprit" in results:
            culprit_loaded.set()
            if len(results["culprit"]) == 1:
                culprit_runs.set()
                Event().wait()  # its fault reaches the other slot first, which ends the process
        elif culprit_loaded.is_set() and culprit_runs.wait():
            raise explain(RuntimeError(ERRORS["lost"]), self.device)
        for name in results.keys() & ERRORS:
            if len(results[name]) > 1:  # as in a probe
                raise explain(RuntimeError(ERRORS[name]), self.device)
        return results | {name: results[name] * np.float32(FACTORS[name]) for name in results.keys() & FACTORS}


def open_session(files, config):
    backend = import_module("engine.worker.torch_worker" if "source" in files else "engine.worker.onnx_worker")
    session = backend.open_session(files, config._replace(device="cpu"))
    return session if config.device == "cpu" else WrongGpuSession(session, config.device)


def check_device(device):
    if device == "cuda:1":
        raise GraphferryError(Code.DEVICE_UNAVAILABLE, "cuda:1 cannot be used: it has fallen off the bus.")


if __name__ == "__main__":
    device_check.gpu_kind = lambda _: "Test GPU"
    serve(open_session, check_device)
