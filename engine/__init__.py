"""Converts, stores and runs models. Knows nothing of HTTP."""

import os

# ONNX Runtime reads this once, at import, and reports usage without it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
