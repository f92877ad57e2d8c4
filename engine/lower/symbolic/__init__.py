"""Symbolic sizes: what is known of them, and how the graph computes and checks them."""
