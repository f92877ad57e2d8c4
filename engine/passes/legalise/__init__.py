"""Rewrites nodes that are valid, or nearly so, but have no ONNX Runtime kernel for their dtypes."""
