"""Rewrites of the nodes that ONNX Runtime's kernels get wrong, for conversions and uploads. docs/kernels.md lists them.

None adds a branch: an `If` on data would stop requests from being batched, and calls from becoming CUDA graphs.
"""

# An operator's corrections are tried in this order, and a node must be valid before the others build on it.
from engine.passes.corrections import standard

# isort: split
from engine.passes.corrections import classical, integers, nan, normalisations, recurrent, sums, tails
from engine.passes.corrections.registry import CORRECTIONS

__all__ = ["CORRECTIONS", "classical", "integers", "nan", "normalisations", "recurrent", "standard", "sums", "tails"]
