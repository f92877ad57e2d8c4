"""The converter for ONNX uploads: reads the file, converts its opset, and applies a signature."""
