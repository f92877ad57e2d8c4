"""Keeps the optimiser of ONNX Runtime from the fusions that it gets wrong."""
