"""Compares converted torchvision detectors with torchvision itself."""
