"""Loads TorchScript and `.pt2` files, finds their inputs and outputs, and interprets them one operator at a time."""
