import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from tests.support.service import free_port, wait_until_up

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
INSTALL = ["make install", "source .venv/bin/activate"]
"""`make test` has done these by the time that this runs."""


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_commands_work_as_printed(tmp_path):
    commands = "".join(re.findall(r"^```sh\n(.*?)^```", README, re.MULTILINE | re.DOTALL)).splitlines()
    assert commands[: len(INSTALL)] == INSTALL
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("*.pt"))
    for name in ("app.py", "engine.py"):
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    (scratch := tmp_path / "scratch").mkdir()
    # Port 8000 may be in use, so the server and curl are each told of another in their own settings.
    port = free_port()
    (tmp_path / ".curlrc").write_text(f'connect-to = "localhost:8000:127.0.0.1:{port}"\nnoproxy = "*"\nfail\n')
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GRAPHFERRY_")}
    environment |= {"GRAPHFERRY_PORT": str(port), "CURL_HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path)}
    environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TMPDIR": str(scratch)}
    how = {"shell": True, "cwd": tmp_path, "env": environment, "text": True}

    printed = {}
    with ExitStack() as stack:
        for command in commands[len(INSTALL) :]:
            if command.startswith("graphferry serve"):
                assert list(scratch.glob("graphferry*")) == []
                server = stack.enter_context(subprocess.Popen(f"exec {command}", **how))
                stack.callback(server.send_signal, signal.SIGINT)
                wait_until_up(f"http://127.0.0.1:{port}/healthz", server)
            else:
                printed[" ".join(command.split()[:2])] = subprocess.check_output(command, **how)
    assert server.returncode == 0

    x = torch.tensor([[1.0, 2, 3, 4]])
    expected = torch.jit.load(tmp_path / "examples/mlp.pt")(x).detach()
    answers = [
        json.loads(printed["graphferry infer"].splitlines()[1]),
        json.loads(printed["curl localhost:8000/infer"])["outputs"]["output"]["data"],
    ]
    for name in ("mlp.onnx", "net.onnx"):
        session = onnxruntime.InferenceSession(tmp_path / name, providers=["CPUExecutionProvider"])
        answers += session.run(None, {"x": x.numpy()})
    for answer in answers:
        np.testing.assert_allclose(answer, expected, atol=1e-6)


def test_it_links_to_every_page_and_to_nothing_else():
    linked = {ROOT / target for target in re.findall(r"\]\(([^)#]+)", README)}
    assert [path for path in linked if not path.exists()] == []
    assert set((ROOT / "docs").glob("*.md")) <= linked
