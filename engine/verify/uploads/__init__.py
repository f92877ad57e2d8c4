"""Verifies an ONNX upload: what is served, against the file with the optimiser off and against onnx's evaluator."""
