"""A function for each ONNX operator that a header can hold. Importing this package fills the table."""

from engine.codegen.rules import elementwise, indexing, layout, normalisation, products, reductions, windows
from engine.codegen.rules.step import RULES

__all__ = ["RULES", "elementwise", "indexing", "layout", "normalisation", "products", "reductions", "windows"]
