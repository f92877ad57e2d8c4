"""ONNX's own node tests, through the real service and through bare ONNX Runtime.

python -m benchmarks.onnx_nodes [--only REGEX] [--list]
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import sys
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx
import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

from engine.tensors.dtypes import name_of
from tests.support.service import Service, decode, encode, serving

PASS, REFUSED, WRONG, BROKEN = "pass", "refused", "wrong", "5xx"
_BFLOAT16_TOLERANCE = 2**-6
"""As in ONNX's own runner."""


def as_datum(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [as_datum(item) for item in value]
    return None if value is None else np.asarray(value)


def data_sets(case: TestCase) -> list[tuple[dict[str, Any], list[Any]]]:
    """Each set's inputs by name, and its expected outputs."""
    assert case.model
    names = [value.name for value in case.model.graph.input]
    return [
        (dict(zip(names, as_datum(list(inputs)), strict=False)), as_datum(list(outputs)))
        for inputs, outputs in case.data_sets or ()
    ]


def agrees(got: Any, expected: Any, case: TestCase) -> bool:
    if expected is None or got is None:
        return got is expected
    if isinstance(expected, list):
        alike = isinstance(got, list) and len(got) == len(expected)
        return alike and all(agrees(*pair, case) for pair in zip(got, expected, strict=True))
    dtype = name_of(expected.dtype)
    if not isinstance(got, np.ndarray) or (name_of(got.dtype), got.shape) != (dtype, expected.shape):
        return False
    if "float" not in dtype:
        return bool(got.tolist() == expected.tolist())
    rtol = max(case.rtol, _BFLOAT16_TOLERANCE) if dtype == "bfloat16" else case.rtol
    return bool(np.allclose(got.astype(np.float64), expected.astype(np.float64), rtol, case.atol, equal_nan=True))


def to_json(value: Any) -> Any:
    return [to_json(item) for item in value] if isinstance(value, list) else None if value is None else encode(value)


def from_json(value: Any) -> Any:
    return [from_json(item) for item in value] if isinstance(value, list) else None if value is None else decode(value)


def through_service(service: Service, case: TestCase) -> tuple[str, str]:
    """The outcome, and the service's reason for a refusal."""
    assert case.model
    converted = service.convert(case.model.SerializeToString())
    if not converted.is_success:
        return _failure(converted)
    for inputs, expected in data_sets(case):
        body = {"model": converted.json()["id"], "inputs": {name: to_json(value) for name, value in inputs.items()}}
        reply = service.client.post("/infer", json=body)
        if not reply.is_success:
            return _failure(reply)
        if not agrees(from_json(list(reply.json()["outputs"].values())), expected, case):
            return WRONG, ""
    return PASS, ""


def _failure(reply: httpx.Response) -> tuple[str, str]:
    return BROKEN if reply.is_server_error else REFUSED, reply.json()["detail"]


def _run_bare(case: TestCase) -> None:
    assert case.model
    ort.set_default_logger_severity(4)
    try:
        session = ort.InferenceSession(case.model.SerializeToString(), providers=["CPUExecutionProvider"])
        right = all(agrees(session.run(None, inputs), expected, case) for inputs, expected in data_sets(case))
    except Exception:  # ONNX Runtime's exceptions share no base class
        sys.exit(1)
    sys.exit(0 if right else 2)


def through_bare_runtime(case: TestCase) -> str:
    """In a process of its own, which a case may crash."""
    process = multiprocessing.get_context("fork").Process(target=_run_bare, args=(case,))
    process.start()
    process.join()
    return {0: PASS, 2: WRONG}.get(process.exitcode or 0, REFUSED)


def _report(rows: Mapping[str, Sequence[str]]) -> None:
    columns = (PASS, REFUSED, WRONG, BROKEN)
    print(f"| | {' | '.join(columns)} |\n|---|---|---|---|---|")
    for label, outcomes in rows.items():
        counts = Counter(outcomes)
        print(f"| {label} | {' | '.join(f'{counts[column]:,}' for column in columns)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--list", action="store_true", help="print each case that either does not pass")
    arguments = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):  # the cases overflow and divide by zero on purpose
        cases = [case for case in load_model_tests(kind="node") if re.search(arguments.only, case.name)]
    bare = [through_bare_runtime(case) for case in cases]
    with serving("--device", "cpu") as service, ThreadPoolExecutor(2) as threads:
        ours = list(threads.map(partial(through_service, service), cases))
    for case, theirs, (outcome, reason) in zip(cases, bare, ours, strict=True):
        if outcome != PASS or (arguments.list and theirs != PASS):
            print(f"{case.name}: {outcome} (bare: {theirs}) {reason}")
    _report({"graphferry": [outcome for outcome, _ in ours], f"ONNX Runtime {ort.__version__}": bare})


if __name__ == "__main__":
    main()
