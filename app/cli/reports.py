"""Prints a model, or a failure, for a person to read."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from app.cli.errors import CommandError
from app.cli.terminal import Styled, count, echo, print_json, table

_FORMATS = {"torchscript": "TorchScript", "onnx": "ONNX", "pt2": ".pt2"}
_COLUMNS = {"op": "OPERATOR", "count": "COUNT", "module": "MODULE", "source": "SOURCE", "reason": "REASON"}
_HINTS = {
    "unauthorized": "Pass --api-key, or set GRAPHFERRY_API_KEY.",
    "model_not_found": "`graphferry models` lists them.",
}
"""The server's remedies name fields and routes. These are their equivalents on the command line."""


def report_model(title: str, model: dict[str, Any]) -> None:
    source, graph = model["source"], model["graph"]
    result = "runs on PyTorch" if model["runtime"] == "torch" else f"ONNX opset {graph['opset']}"
    origin = f"{_FORMATS.get(source['format'], source['format'])}, {decimal(source['bytes'])}"
    echo((title, "bold"), (f"  {origin} -> {result}, {count(len(graph['nodes']), 'node')}", "dim"))
    table([_port_row(side, port) for side in ("input", "output") for port in model[f"{side}s"]], indent=2)
    for constraint in model.get("constraints", ()):
        echo(("  needs ", "dim"), constraint)
    if processing := model.get("processing"):
        echo(("  processing ", "dim"), _processing(processing))
    if metadata := model.get("metadata"):
        echo(("  metadata ", "dim"), ", ".join(metadata))
    verification = model["verification"]
    status = verification["status"]
    echo((f"  verification {status}", "green" if status == "passed" else "yellow"), _findings(verification))
    report_warnings(model["warnings"], indent="  ")


def report_warnings(warnings: Iterable[dict[str, str]], *, indent: str = "", stderr: bool = False) -> None:
    for warning in warnings:
        echo((f"{indent}warning {warning['code']}", "yellow"), f": {warning['detail']}", stderr=stderr)


def report_written(path: Path) -> None:
    echo("Wrote ", (str(path), "bold"), (f" ({decimal(path.stat().st_size)})", "dim"))


def report_failure(failure: CommandError, *, as_json: bool = False) -> None:
    if as_json:
        print_json(failure.problem)
    echo(("error", "bold red"), (f" {failure.code}", "red"), f": {failure.detail}", stderr=True)
    if unsupported := failure.problem.get("unsupported"):
        keys = [key for key in _COLUMNS if any(entry.get(key) for entry in unsupported)]
        rows = [[str(entry.get(key) or "") for key in keys] for entry in unsupported]
        table(rows, [_COLUMNS[key] for key in keys], indent=2, stderr=True)
    if failure.code == "inputs_required":
        shapes = (_shape_flag(entry) for entry in failure.problem.get("signature", ()))
        echo(("hint", "cyan"), f": Pass --example inputs.npz, or fill in {' '.join(shapes)}", stderr=True)
    elif failure.code == "unsupported_op" and "runtime=auto" in failure.detail:  # only if PyTorch could run it
        echo(("hint", "cyan"), ": `graphferry ops` lists what converts. `infer` and `serve` use PyTorch.", stderr=True)
    elif field := failure.problem.get("field"):
        flag = f"--{field.replace('_', '-')}"
        echo(
            ("hint", "cyan"), f": Set {flag}. --no-processing leaves out the files in the model's folder.", stderr=True
        )
    elif hint := _HINTS.get(failure.code):
        echo(("hint", "cyan"), f": {hint}", stderr=True)
    for line in failure.problem.get("log", ()):
        echo((f"  {line}", "dim"), stderr=True)


def show_axes(shape: list[Any] | None) -> str:
    return "any shape" if shape is None else f"[{', '.join('?' if axis is None else str(axis) for axis in shape)}]"


def _port_row(side: str, port: dict[str, Any]) -> list[Styled]:
    notes = filter(None, (port.get("kind"), port.get("optional") and "optional", port.get("role")))
    return [(side, "dim"), (port["name"], "cyan"), port["dtype"], show_axes(port["shape"]), (", ".join(notes), "dim")]


def _processing(processing: dict[str, Any]) -> str:
    parts = []
    if text := processing.get("text"):
        parts.append(f"text of up to {text['max_tokens']} tokens" if text["max_tokens"] else "text")
    if image := processing.get("image"):
        parts.append(f"images as {' x '.join(map(str, image['size']))}" if image["size"] else "images")
    if "pooling" in processing:
        parts.append(f"embeddings of {processing['dimensions']} dimensions ({processing['pooling']} pooling)")
    if "labels" in processing:
        parts.append(count(processing["labels"], "label"))
    return ", ".join(parts)


def _findings(verification: dict[str, Any]) -> str:
    findings = [count(verification["runs"], "run")] if verification.get("runs") else []
    if verification.get("max_abs_error") is not None:
        findings.append(f"largest error {verification['max_abs_error']:.2g}")
    sentences = filter(None, (", ".join(findings), verification.get("detail")))
    return f": {'. '.join(sentences)}".removesuffix(": ")


def _shape_flag(entry: dict[str, Any]) -> str:
    return f"--shape {shlex.quote(','.join(map(str, entry['shape'])) + ':' + entry['dtype'])}"
