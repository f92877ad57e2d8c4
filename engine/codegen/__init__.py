"""A stored ONNX graph as one C++ header.

`walk` gives each node to its rule in `rules/`. Rules build lazy `tensors`, and the `kernels` that store them.
`schedule` orders the kernels and plans their buffers, and `printing` and `header` write the text.
"""
