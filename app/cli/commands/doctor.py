"""`graphferry doctor`. The engine examines the machine in a process of its own, since that loads PyTorch."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from argparse import Namespace
from typing import Any

from app.cli.errors import Exit
from app.cli.terminal import Styled, print_json, progress, table
from engine.errors import summarise
from engine.process.spawn import describe_exit, with_our_packages
from engine.sandbox.platform import unsupported_reason

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}
_TIMEOUT_SECONDS = 300


def run(arguments: Namespace) -> Exit:
    with progress("doctor") as report:
        report("trying the libraries and devices")
        findings = [*_engine_findings(arguments.device), _sandbox_finding()]
    if arguments.json:
        print_json({"findings": findings})
    else:
        table(row for finding in findings for row in _rows(finding))
    return Exit.MODEL if any(finding["status"] == "failed" for finding in findings) else Exit.OK


def _engine_findings(device: str) -> list[dict[str, Any]]:
    command = [sys.executable, "-P", "-m", "engine.doctor", device]
    try:
        child = subprocess.run(
            command,
            env=with_our_packages(os.environ),
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
        return list(json.loads(child.stdout))
    except subprocess.TimeoutExpired:
        return [
            _finding("devices", "failed", f"No answer in {_TIMEOUT_SECONDS} s.", "Check the driver with nvidia-smi.")
        ]
    except ValueError:
        last_line = summarise(RuntimeError(child.stderr.strip().rpartition("\n")[2] or "no message"))
        detail = f"The check ended with {describe_exit(child.returncode)}: {last_line}."
        return [_finding("libraries", "failed", detail, "Install graphferry again, in a new virtual environment.")]


def _sandbox_finding() -> dict[str, Any]:
    if reason := unsupported_reason():
        return _finding("sandbox", "warning", f"Models cannot be confined: {reason}.", "Use only files that you trust.")
    return _finding("sandbox", "ok", "Converters and workers are confined with Landlock and seccomp.", None)


def _finding(topic: str, status: str, detail: str, remedy: str | None) -> dict[str, Any]:
    return {"topic": topic, "status": status, "detail": detail, "remedy": remedy}


def _rows(finding: dict[str, Any]) -> list[list[Styled]]:
    row: list[Styled] = [(finding["status"], _STYLES[finding["status"]]), (finding["topic"], "bold"), finding["detail"]]
    return [row, ["", "", (finding["remedy"], "cyan")]] if finding["remedy"] else [row]
