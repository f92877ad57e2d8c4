"""The peers' own virtual environments, kept outside the checkout."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "graphferry" / "benchmarks"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_MLSERVER_LOCK = (Path(__file__).parents[2] / "requirements" / "mlserver.txt").read_text().splitlines()
"""Left to itself, pip finds no set of OpenTelemetry's packages that agree."""
TRITON_WHEEL = "nvidia-pytriton==0.7.0"
MLSERVER = next(line for line in _MLSERVER_LOCK if line.startswith("mlserver=="))


def runtime_version() -> str:
    return next(
        each.version for name in ("onnxruntime-gpu", "onnxruntime") for each in metadata.distributions(name=name)
    )


def installed(name: str, *steps: list[str]) -> Path:
    """Each step is the arguments of one `pip install`. Every peer gets the ONNX Runtime version that we use."""
    steps = (*steps[:-1], [*steps[-1], f"onnxruntime=={runtime_version()}"])
    folder = CACHE / f"{name}-{hashlib.sha256(repr((sys.version, steps)).encode()).hexdigest()[:12]}"
    if not (folder / "complete").exists():
        print(f"Installing {name} in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        for step in steps:
            subprocess.run([folder / "bin/pip", "install", "-qq", "--no-warn-conflicts", *step], check=True)
        (folder / "complete").touch()
    return folder


def triton_packages() -> Path:
    """The site-packages folder. Only the wheel's server is used, and its Python backend needs NumPy 1."""
    packages = installed("triton", ["--no-deps", TRITON_WHEEL], ["numpy<2"]) / f"lib/python{PYTHON}/site-packages"
    home = packages / "pytriton/tritonserver"
    stub = home / "backends/python/triton_python_backend_stub"
    if not stub.exists():
        shutil.copy(home / "python_backend_stubs" / PYTHON / stub.name, stub)
    return packages


def openvino_python() -> Path:
    """OpenVINO is installed without its dependencies, since one of them sends telemetry."""
    return installed("openvino", ["--no-deps", "openvino==2026.5.1"], ["numpy", "packaging"]) / "bin/python"


def torchvision_python() -> Path:
    """pip chooses the torchvision that goes with our PyTorch."""
    torch = f"torch=={metadata.version('torch').partition('+')[0]}"
    return installed("torchvision", [torch, "torchvision"]) / "bin/python"


def mlserver_command() -> Path:
    return installed("mlserver", _MLSERVER_LOCK) / "bin/mlserver"
