"""Threads under the memory limit."""

import resource
import subprocess
import sys

import pytest

from engine.sandbox import threads
from engine.settings import EngineSettings

FILL = """
import os
from engine.sandbox.enter import confine
from engine.settings import EngineSettings

os.environ["OPENBLAS_NUM_THREADS"] = "1"
confine(EngineSettings(process_memory_mb=512), [])
from engine.errors import OutOfMemoryError
from engine.backends.onnxruntime.session import _SMALLEST_MODEL, Session

sessions = []
try:
    while True:
        sessions.append(Session(_SMALLEST_MODEL, threads=16))
except OutOfMemoryError as error:
    print(len(sessions), error, flush=True)
os._exit(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="memory is capped only on Linux")
def test_threads_past_the_cap_are_an_error_and_their_size_does_not_follow_ulimit():
    def enlarge_stacks():
        most = resource.getrlimit(resource.RLIMIT_STACK)[1]
        resource.setrlimit(resource.RLIMIT_STACK, (64 << 20 if most == resource.RLIM_INFINITY else most, most))

    said = subprocess.check_output([sys.executable, "-c", FILL], preexec_fn=enlarge_stacks, text=True, timeout=300)
    assert int(said.split()[0]) >= 2
    assert "--process-memory-mb" in said


def test_a_converter_takes_no_more_threads_than_its_memory_affords(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 192)
    assert [threads.affordable_threads(EngineSettings(process_memory_mb=mb)) for mb in (100, 4096, 1 << 20)] == [
        1,
        16,
        192,
    ]
