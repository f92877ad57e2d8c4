"""Verifies an ONNX upload: compares the served graph with the unoptimised upload and with onnx's evaluator."""
