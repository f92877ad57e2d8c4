"""Cuts a graph into stages, so that requests of different lengths can share its matrix products with no padding.

A row is a tensor's last axis, at one position of all its other axes: one token's features. A product with a constant
matrix computes each row from that row alone, whatever the other axes mean, so it may run on the rows of many requests
at once. Every node that is not known to be row-wise runs for each request, on the tensors that it would get alone.

It works on the optimised cache's graph, as protobuf, since onnx-ir drops the entries that locate prepacked weights.
"""
