"""Loads TorchScript files."""
