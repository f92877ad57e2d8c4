import os
import signal
from types import SimpleNamespace

import pytest

from engine.optimise import aside
from engine.optimise.aside import tune_aside

POSSIBLE = {"possible": True, "reason": "shown"}


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_verdict_and_the_copy_come_back(tmp_path):
    tuner = SimpleNamespace(batching=lambda: POSSIBLE, served_copy=lambda: b"copy")
    assert tune_aside(tuner, tmp_path / "served.onnx") == POSSIBLE
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"served.onnx": b"copy"}


@pytest.mark.parametrize("fault", [crash, signal.pause])
def test_a_crash_or_a_hang_only_turns_batching_off(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(aside, "_MOST_SECONDS", 1)
    assert not tune_aside(SimpleNamespace(batching=fault), tmp_path / "served.onnx")["possible"]


def test_a_crash_in_the_copy_keeps_the_verdict(tmp_path):
    assert (
        tune_aside(SimpleNamespace(batching=lambda: POSSIBLE, served_copy=crash), tmp_path / "served.onnx") == POSSIBLE
    )
    assert not list(tmp_path.iterdir())
