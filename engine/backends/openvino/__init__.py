"""Runs the layers of a bfloat16 model on OpenVINO, and the rest of it on ONNX Runtime."""
