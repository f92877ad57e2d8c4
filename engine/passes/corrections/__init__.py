"""Rewrites of the nodes that ONNX Runtime's kernels get wrong, for conversions and uploads. docs/kernels.md lists them.

No correction adds a branch: a data-dependent `If` would prevent both batching and the capture of CUDA graphs.
"""

# An operator's corrections are tried in import order. `standard` is first, since the others need a valid node.
from engine.passes.corrections import standard

# isort: split
from engine.passes.corrections import classical, integers, nan, normalisations, recurrent, sums, tails
from engine.passes.corrections.registry import CORRECTIONS

__all__ = ["CORRECTIONS", "classical", "integers", "nan", "normalisations", "recurrent", "standard", "sums", "tails"]
