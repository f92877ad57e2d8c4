"""Lazy tensors, and the expressions and loops that compute them."""
