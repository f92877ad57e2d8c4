"""Intercepts PyTorch operator calls on fake tensors, and dispatches them to rules."""
