"""Turns the operators that a replay calls into an ONNX graph that ONNX Runtime loads."""
