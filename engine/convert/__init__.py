"""Converts an uploaded file to a verified ONNX model and its description. `build.py` is the entry point."""
