"""Renews the list of ONNX Runtime's CUDA kernels that conversions are checked against.

    python -m benchmarks.gpu.kernels

ONNX Runtime starts each of its providers to list them, so this needs a GPU, and TensorRT's libraries too.
"""

from __future__ import annotations

from collections import defaultdict

import onnxruntime as ort
from onnxruntime.capi import _pybind_state

from engine.backends.onnxruntime.cuda_provider import CUDA, load_libraries
from engine.optimise.cuda_kernels import TABLE

_OPEN_END = 2**31 - 1


def main() -> None:
    load_libraries()
    rows: dict[tuple[str, int, int], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for kernel in _pybind_state.get_all_opkernel_def():
        if kernel.provider != CUDA or "internal" in kernel.domain:
            continue
        if kernel.domain:
            rows[f"{kernel.domain}::{kernel.op_name}", 1, 1] = {}
            continue
        first, last = kernel.version_range  # a range that is open serves only the version that it starts with
        row = rows[kernel.op_name, first, first if last == _OPEN_END else last]
        for name, types in kernel.type_constraints.items():
            if tensors := {text[7:-1] for text in types if text.startswith("tensor(")}:
                row[name] |= tensors
    lines = [
        " ".join([*map(str, key), *(f"{name}={','.join(sorted(types))}" for name, types in sorted(row.items()))])
        for key, row in sorted(rows.items())
    ]
    heading = f"ONNX Runtime {ort.__version__}: operator, first and last version, and the dtypes of each type variable"
    TABLE.write_text("\n".join([heading, *lines, ""]))


if __name__ == "__main__":
    main()
