"""Stops ONNX Runtime's graph optimiser from applying the rewrites that it gets wrong."""
