"""A rule for each ONNX operator that can be written as C++. Importing this package registers them all."""

from engine.codegen.rules import elementwise, indexing, layout, normalisation, products, reductions, windows
from engine.codegen.rules.context import RULES

__all__ = ["RULES", "elementwise", "indexing", "layout", "normalisation", "products", "reductions", "windows"]
