"""Decides whether a difference from PyTorch is a bug, and finds the operator that causes it."""
