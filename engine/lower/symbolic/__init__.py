"""Symbolic sizes: what is known about them, and how the graph computes and checks them."""
