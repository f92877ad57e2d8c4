"""Generates one C++ header from a stored ONNX graph.

`task` is the entry point. `walker` applies each node's rule from `rules/`. Rules build the lazy tensors and kernels
of `ir/`. `schedule` orders the kernels and plans their buffers, and `printing` and `header` write the text.
"""
