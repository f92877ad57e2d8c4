"""Quantised models. The rules follow the arithmetic of PyTorch's x86 kernels, down to the order of their roundings."""

from engine.lower.rules.quantised import (
    averages,  # noqa: F401
    dynamic,  # noqa: F401
    elementwise,  # noqa: F401
    embeddings,  # noqa: F401
    layers,  # noqa: F401
    moves,  # noqa: F401
    simulated,  # noqa: F401
    steps,  # noqa: F401
)
