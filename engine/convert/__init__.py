"""From an uploaded file to a verified ONNX model and its description."""
