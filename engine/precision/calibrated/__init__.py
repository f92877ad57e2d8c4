"""Convolutions in int8, with scales that are calibrated on the examples (static quantisation).

ONNX Runtime's `quantize_static` writes the same QDQ nodes. But it has one scale for all of a tensor's channels, drops a
bit of every weight to avoid saturation, and silently clips an input that leaves the calibrated range.
"""
