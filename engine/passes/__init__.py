"""ONNX-to-ONNX passes that every model goes through, converted or uploaded."""
