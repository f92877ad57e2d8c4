import gc
import os

from engine.backends.onnxruntime.session import Session
from engine.process.forked import run_forked, try_forked
from tests.support.models import one_node


def test_the_child_does_not_collect_a_session_of_the_parent():
    """The session's destructor would wait for threads that do not exist in the child."""
    cycle = [Session(one_node("Abs", "float32", [1]), threads=2)]
    cycle.append(cycle)
    gc.collect()  # makes it old, so that only a full collection frees it
    del cycle
    assert run_forked(gc.collect, timeout=10) >= 0


def test_a_step_with_jit_forks_stays_in_this_process_and_is_still_optional(caplog):
    assert try_forked("Asking", os.getpid, 10, has_jit_forks=True) == os.getpid()
    assert try_forked("Dividing", lambda: 1 / 0, 10, has_jit_forks=True) is None
    assert "Dividing failed" in caplog.text


def test_a_foreseen_failure_is_logged_without_a_traceback(caplog):
    assert try_forked("Loading", lambda: Session(b"no model", threads=1), 10) is None
    assert "cannot load the graph" in caplog.text
    assert "Traceback" not in caplog.text
