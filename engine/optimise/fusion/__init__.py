"""Rewrites that let ONNX Runtime use its fused kernels."""
