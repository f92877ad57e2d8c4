"""Tensors outside any framework: dtypes, signatures, and the JSON, NumPy and frame encodings."""
