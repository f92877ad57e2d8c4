"""Converts a model to a lower precision (tf32, float16, bfloat16 or int8), and measures the error that this causes."""
