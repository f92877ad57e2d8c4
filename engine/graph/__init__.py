"""Building and describing ONNX graphs."""
