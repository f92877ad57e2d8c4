"""Verifies a converted graph against PyTorch on inputs beyond the example, and finds the operator at fault."""
