"""Probes: the inputs beyond the examples on which a converted PyTorch model is tested."""
