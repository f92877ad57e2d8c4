import ast
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from tests.support.onnx_models import parsed
from tests.support.processing import encoder_file, tokenizer_file
from tests.support.service import free_port, wait_until_up

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
INSTALL = ["make install", "source .venv/bin/activate"]
"""`make test` has done these by the time that this runs."""


def blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", README, re.MULTILINE | re.DOTALL))


def write_text_and_image_files(folder):
    """Stand-ins for the reader's own. The classifier names an image's strongest colour."""
    (folder / "minilm.onnx").write_bytes(encoder_file())
    (folder / "tokenizer.json").write_bytes(tokenizer_file())
    classifier = "(float[b, 3, 224, 224] x) => (float[b, 3] y) { means = GlobalAveragePool(x) y = Flatten(means) }"
    (folder / "resnet.onnx").write_bytes(parsed(classifier))
    (folder / "labels.txt").write_text("red\ngreen\nblue\n")
    Image.new("RGB", (320, 240), "green").save(folder / "cat.jpg")


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_commands_work_as_printed(tmp_path):
    commands = list(filter(None, blocks("sh").splitlines()))
    assert commands[: len(INSTALL)] == INSTALL
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("*.pt"))
    write_text_and_image_files(tmp_path)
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

    printed = defaultdict(list)
    with ExitStack() as stack:
        for command in commands[len(INSTALL) :]:
            if command.startswith("graphferry serve"):
                assert list(scratch.glob("graphferry*")) == []
                server = stack.enter_context(subprocess.Popen(f"exec {command}", **how))
                stack.callback(server.send_signal, signal.SIGINT)
                wait_until_up(f"http://127.0.0.1:{port}/healthz", server)
            else:
                printed[" ".join(command.split()[:2])].append(subprocess.check_output(command, **how))
        # The last line is ours, to show what the example should have printed.
        program = blocks("python").replace("localhost:8000", f"127.0.0.1:{port}") + "print(net(x).tolist())"
        (tmp_path / "readme.py").write_text(program)
        described, output, label, eager = subprocess.check_output("python readme.py", **how).splitlines()
    assert server.returncode == 0
    assert list(scratch.glob("graphferry*")) == []

    assert described.startswith("{'status': 'passed'")
    np.testing.assert_allclose([float(each) for each in output.strip("[]").split()], json.loads(eager)[0], atol=1e-6)
    assert ast.literal_eval(label) == json.loads(printed["curl localhost:8000/infer"][1])["top"][0][0]
    assert ast.literal_eval(label)["label"] == "green"
    vectors = [each["embedding"] for each in json.loads(printed["curl localhost:8000/v1/embeddings"][0])["data"]]
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), [1, 1], rtol=1e-6)

    x = torch.tensor([[1.0, 2, 3, 4]])
    expected = torch.jit.load(tmp_path / "examples/mlp.pt")(x).detach()
    answers = [
        json.loads(printed["graphferry infer"][0].splitlines()[1]),
        json.loads(printed["curl localhost:8000/infer"][0])["outputs"]["output"]["data"],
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
