"""Stock ONNX Runtime on the CPU, the same for every peer."""

from __future__ import annotations

from typing import Any

import onnxruntime as ort


def open_session(path: str, threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # As in graphferry's workers. By default threads spin on for 40 ms, on the cores that the next measurement needs.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])
