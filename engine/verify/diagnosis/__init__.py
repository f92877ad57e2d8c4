"""Decides whether a difference from PyTorch is a fault, and finds the operator behind it."""
