"""Lowers the operator calls of an interpreted PyTorch program to an ONNX graph that ONNX Runtime can load."""
