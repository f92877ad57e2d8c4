"""Ending children."""

import signal
import subprocess
import sys

from engine.process import spawn
from tests.app.processes import eventually


def test_a_child_that_does_not_leave_is_killed_without_holding_up_the_caller(monkeypatch):
    monkeypatch.setattr(spawn, "_EXIT_SECONDS", 0.5)
    child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    spawn.reap(child)
    assert child.returncode is None
    assert eventually(lambda: child.returncode) == -signal.SIGKILL
