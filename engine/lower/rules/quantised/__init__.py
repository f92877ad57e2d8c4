"""Quantised models. The rules follow the arithmetic of PyTorch's x86 kernels, down to the order of their roundings."""

from engine.lower.rules.quantised import averages, dynamic, elementwise, embeddings, layers, moves, simulated, steps  # noqa: F401
