"""An uploaded ONNX model: reading it, moving it to another opset, and applying a signature."""
