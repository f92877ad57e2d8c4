"""Adapts a TorchScript file from another release, build or device so that this PyTorch can run it."""
