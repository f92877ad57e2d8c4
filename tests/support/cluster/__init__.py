"""A Ray cluster on loopback."""
