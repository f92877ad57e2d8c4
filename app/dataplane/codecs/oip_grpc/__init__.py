"""The Open Inference Protocol in protobuf: its messages, and the codec of `ModelInfer`."""
