"""Compares a conversion with PyTorch, beyond the example, and finds the operator at fault."""
