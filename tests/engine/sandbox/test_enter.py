"""Each guard, tried on files, listeners and a process that the test makes."""

import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from engine.process.spawn import forward_to_log, without_secrets
from engine.sandbox import platform
from engine.sandbox.linux import landlock
from engine.sandbox.platform import unconfined_reason
from engine.settings import EngineSettings
from tests.app.processes import eventually

confinable = pytest.mark.skipif(bool(platform.unsupported_reason()), reason=str(platform.unsupported_reason()))
NOBODY = 65534


def attempt(**given):
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in ("job/source", "work/.keep", "secret", "spare", "library/module.py", "library/data/model"):
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text("text")
        for name in ("linked.py", "linked-1.dist-info/METADATA"):
            for folder in ("cache", "view"):
                (root / folder / name).parent.mkdir(exist_ok=True)
            (root / "cache" / name).touch()
            (root / "view" / name).symlink_to(root / "cache" / name)
        (root / "library/link").symlink_to("data")
        for kind, name, key in ((socket.SOCK_STREAM, "stream", "tcp"), (socket.SOCK_DGRAM, "datagram", "udp")):
            for family, address in ((socket.AF_UNIX, str(root / name)), (socket.AF_INET, ("127.0.0.1", 0))):
                listener = stack.enter_context(socket.socket(family, kind))
                listener.bind(address)
                if kind == socket.SOCK_STREAM:
                    listener.listen()
            given[key] = listener.getsockname()[1]
        for path in (root, *root.rglob("*")):
            os.chown(path, given.get("user", -1), -1)
        neighbour = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=given.get("user")))
        given |= {"root": str(root), "neighbour": neighbour.pid}
        command = [sys.executable, "-m", "tests.engine.sandbox.attempts", json.dumps(given)]
        environment = os.environ | {"LD_LIBRARY_PATH": str(root / "library")}
        finished = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise RuntimeError(finished.stderr)
    return json.loads(finished.stdout)


@confinable
def test_without_confinement_every_attempt_succeeds():
    found = attempt(free=True)
    assert [found["needed"], found["forbidden"]] == found["all"]


@confinable
@pytest.mark.parametrize(
    ("given", "optional"),
    [
        ({}, []),
        ({"forks": True}, ["fork"]),
        ({"gpu": True}, ["share memory", "have a Unix socket", "name its thread"]),
        ({"forks": True, "user": NOBODY}, ["fork"]),
        ({"forks": True, "abi": 1}, ["fork"]),
        ({"forks": True, "abi": 4, "user": NOBODY}, ["fork"]),
        ({"early_thread": True, "abi": 8}, []),
    ],
    ids=str,
)
def test_a_confined_process_can_do_its_work_and_nothing_else(given, optional):
    if given.get("abi", 1) > landlock.version():
        pytest.skip("this kernel's Landlock is older")
    if "user" in given and os.getuid():
        pytest.skip("the other cases are unprivileged already")
    found = attempt(**given)
    assert (found["needed"], found["forbidden"], found["optional"]) == (found["all"][0], [], optional)


@confinable
def test_an_old_landlock_that_would_miss_a_thread_is_an_error():
    with pytest.raises(RuntimeError, match="thread is running already"):
        attempt(early_thread=True, abi=1)


def test_the_reason_for_no_sandbox_is_named(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "needs Linux" in platform.unsupported_reason.__wrapped__()
    assert "--confine" in unconfined_reason(EngineSettings(confine=False))


def test_only_known_variables_are_inherited():
    kept = {"PATH": "/bin", "CUDA_VISIBLE_DEVICES": "1", "OMP_NUM_THREADS": "2"}
    others = dict.fromkeys(["GRAPHFERRY_API_KEY", "DATABASE_URL", "NVIDIA_API_KEY", "CUDA_TOKEN", "https_proxy"], "x")
    assert without_secrets(kept | others) == kept | {"OPENBLAS_NUM_THREADS": "1"}


def test_standard_error_reaches_the_log_as_text_and_a_flood_does_not(caplog):
    reading, writing = os.pipe()
    pipe = os.fdopen(reading, "rb")
    with caplog.at_level(logging.WARNING, "graphferry"):
        forward_to_log(pipe, "flood")
        with os.fdopen(writing, "wb") as file:
            file.write(b"\x1b[2J\rred\n" + b"x" * (1 << 20))
        eventually(lambda: pipe.closed)
    lines = [line for line in caplog.messages if line.startswith("flood")]
    assert lines[0] == r"flood: \x1b[2J\rred"
    assert "dropped" in lines[-1]
    assert sum(map(len, lines)) < 1 << 18
