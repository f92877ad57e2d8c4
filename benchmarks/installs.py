"""Installs the last commit outside the checkout, and checks that it converts, serves and shows its page.

    python -m benchmarks.installs [--torch 2.13.0 2.14.1] [--environments DIR] [--write docs/command-line.md]

The environments are kept, since a CUDA build of PyTorch is several gigabytes. graphferry is installed anew each time.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable
from pathlib import Path

import httpx
import numpy as np
from playwright.sync_api import Error as BrowserError
from playwright.sync_api import sync_playwright

from benchmarks.pages import command_line, publish, table
from benchmarks.serving.environments import CACHE
from tests.support.service import free_port, succeeded, wait_until_up

ROOT = Path(__file__).parents[1]
_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GRAPHFERRY_"))}
_ENVIRONMENT["ORT_DISABLE_TELEMETRY"] = "1"
_INPUT = [[1.0, -2.0, 3.0, 0.5], [0.0, 1.0, 0.0, -4.0]]
_PYTORCH = f"import torch; print(torch.jit.load('mlp.pt')(torch.tensor({_INPUT})).tolist())"
_STOCK = f"import onnxruntime as o; print(o.InferenceSession('mlp.onnx').run(None, dict(x={_INPUT}))[0].tolist())"


def _run(*command: object, folder: Path) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, cwd=folder, env=_ENVIRONMENT, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} ended with {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


class Installed:
    """graphferry in an environment, used from a folder whose app.py and engine.py would stop any process."""

    def __init__(self, home: Path, folder: Path, checkout: Path) -> None:
        self.home, self.folder, self._checkout = home, folder, checkout
        for name in ("app", "engine"):
            (self.folder / f"{name}.py").write_text(f"raise SystemExit('The working folder\\'s {name}.py was run.')\n")
        self.python(shutil.copy(checkout / "examples/mlp.py", self.folder))
        self.expected = json.loads(self.python("-c", _PYTORCH))

    def python(self, *words: object) -> str:
        return _run(self.home / "bin/python", "-P", *words, folder=self.folder)

    def is_whole(self) -> None:
        packages = Path(self.python("-c", "from graphferry.__main__ import SERVER_ROOT; print(SERVER_ROOT)").strip())
        tracked = _run("git", "ls-files", "app", "engine", folder=self._checkout).splitlines()
        missing = [name for name in tracked if not (packages / name).exists()]
        if missing or not packages.is_relative_to(self.home):
            raise RuntimeError(f"It is imported from {packages}, and lacks {missing}.")

    def converts(self) -> None:
        _run(self.home / "bin/graphferry", "convert", "mlp.pt", "-o", "mlp.onnx", folder=self.folder)
        np.testing.assert_allclose(json.loads(self.python("-c", _STOCK)), self.expected, atol=1e-6)

    def serves(self, url: str, process: subprocess.Popen[bytes]) -> None:
        wait_until_up(f"{url}/readyz", process, 600)
        reply = httpx.post(f"{url}/infer", json={"model": "mlp", "inputs": _INPUT}, timeout=60, trust_env=False)
        np.testing.assert_allclose(succeeded(reply)["outputs"]["output"]["data"], self.expected, atol=1e-6)


def _shows_its_page(url: str) -> None:
    if not (chromium := shutil.which("chromium")):
        raise RuntimeError("Chromium is not installed, so the page cannot be looked at.")
    faults: list[str] = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"]).new_page()
        page.on("response", lambda response: faults.append(response.url) if response.status >= 400 else None)
        page.on("pageerror", lambda error: faults.append(error.message))
        page.goto(url)
        page.get_by_role("link", name="mlp").first.click(timeout=60_000)
        page.locator("svg").get_by_text("Softmax").first.wait_for(timeout=60_000)
    if faults:
        raise RuntimeError(f"The page had faults: {faults}")


def _verdict(check: Callable[[], None]) -> str:
    try:
        check()
    except (RuntimeError, AssertionError, BrowserError, httpx.HTTPError) as error:
        print(error, file=sys.stderr)
        return "FAILED"
    return "yes"


def _try(installed: Installed) -> list[str]:
    verdicts = [_verdict(installed.is_whole), _verdict(installed.converts)]
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [str(installed.home / "bin/graphferry"), "serve", "mlp.pt", "--port", str(port), "--data-dir", "store"]
    command += ["--log-requests", "0"]
    with subprocess.Popen(command, cwd=installed.folder, env=_ENVIRONMENT, stdout=sys.stderr) as server:
        try:
            return [*verdicts, _verdict(lambda: installed.serves(url, server)), _verdict(lambda: _shows_its_page(url))]
        finally:
            server.terminate()


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--torch", nargs="+", default=["2.13.0", "2.14.1"], metavar="VERSION")
    parser.add_argument("--environments", type=Path, default=CACHE, help="where to keep them")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        scratch, checkout = Path(name), Path(name, "graphferry")
        _run("git", "clone", "--quiet", ROOT, checkout, folder=scratch)
        _run(sys.executable, "-m", "pip", "wheel", "--no-deps", checkout, folder=scratch)
        origins = {"wheel": next(scratch.glob("*.whl")), "git URL": f"git+{checkout.as_uri()}"}
        for version in arguments.torch:
            home = arguments.environments.resolve() / f"torch-{version}"
            if not (home / "bin/pip").exists():
                venv.create(home, symlinks=True, with_pip=True)
            for kind, origin in origins.items():
                _run(home / "bin/pip", "uninstall", "--yes", "graphferry", folder=scratch)
                _run(home / "bin/pip", "install", f"torch=={version}", origin, folder=scratch)
                installed = Installed(home, Path(tempfile.mkdtemp(dir=scratch)), checkout)
                found = installed.python("-c", "from importlib.metadata import version; print(version('torch'))")
                rows.append([found.strip(), kind, *_try(installed)])
                print(*rows[-1], sep=", ", file=sys.stderr)
    head = ("PyTorch", "from", "has every file", "converts", "serves", "shows its page")
    publish(table(head, rows), arguments.write, "installs")
    sys.exit(any("FAILED" in row for row in rows))


if __name__ == "__main__":
    main()
