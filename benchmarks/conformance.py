"""Has schemathesis send valid and invalid requests to every route, and holds each reply to the OpenAPI document.

python -m benchmarks.conformance --write docs/deploying.md
"""

from __future__ import annotations

import io
import secrets
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import httpx
import torch
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.pages import command_line, publish
from tests.support.service import Service, serving, succeeded

_CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,"
    "response_schema_conformance"
)
_READING, _DELETING = ("--exclude-method", "DELETE"), ("--include-method", "DELETE")
"""Deleting comes last, so that the model is there for the rest."""


def _store_model(service: Service) -> None:
    """The one that the document's examples name, so that requests get past 404."""
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(torch.nn.Linear(4, 3).eval(), torch.ones(2, 4)), file)
    succeeded(service.convert(file.getvalue(), name="mlp", signature=[{"name": "x", "shape": ["batch", 4]}]))


def _schemathesis(service: Service, key: str, examples: int, *flags: str) -> bool:
    command = [
        str(Path(sys.executable).with_name("schemathesis")), "run", f"{service.url}/openapi.json",
        f"--checks={_CHECKS}",
        f"--header=Authorization: Bearer {key}", f"--max-examples={examples}", "--seed=0", "--continue-on-failure",
        "--generation-database=none", "--suppress-health-check=all", "--request-timeout=300", "--warnings=off",
    ]  # fmt: skip
    with tempfile.TemporaryDirectory() as scratch:
        return subprocess.run([*command, *flags], cwd=scratch, check=False).returncode == 0


def _replies(service: Service) -> Counter[tuple[str, str, int]]:
    """The server's own count, by method, route and status."""
    counts = {
        (each.labels["method"].lower(), each.labels["route"], int(each.labels["status"])): int(each.value)
        for family in text_string_to_metric_families(service.client.get("/metrics").text)
        for each in family.samples
        if each.name == "graphferry_requests_total"
    }
    return Counter(counts)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--examples", type=int, default=30, help="generated for each operation; default: 30")
    options, key = parser.parse_args(), secrets.token_hex()
    with serving("--api-key", key, "--log-requests", "0", "--converter-idle", "600") as service:
        service.client.headers["Authorization"] = f"Bearer {key}"
        _store_model(service)
        before = _replies(service)  # /readyz has answered 503 until now
        passed = [_schemathesis(service, key, options.examples, *flags) for flags in (_READING, _DELETING)]
        passed.append(_schemathesis(service, "wrong", 1, "--phases=examples,fuzzing"))
        replies, paths = _replies(service) - before, succeeded(service.client.get("/openapi.json"))["paths"]
    operations = {(method, path) for path, methods in paths.items() for method in methods}
    reached = operations & {(method, route) for method, route, _ in replies}
    failures = sum(count for (_, _, status), count in replies.items() if status >= httpx.codes.INTERNAL_SERVER_ERROR)
    text = (
        f"schemathesis sent {replies.total():,} requests to {len(reached)} of the {len(operations)} "
        f"operations. It got {failures} replies of 5xx, and {'none' if all(passed) else 'SOME'} off the schema."
    )
    publish(text, options.write, "conformance")
    sys.exit(0 if all(passed) and not failures and reached == operations else "A target was missed.")


if __name__ == "__main__":
    main()
