"""Proves that the rows of a batch are computed independently, by tracking the batch axis through every node.

This is an abstract interpretation. It compares two runs: one request alone, and that request merged with others along
axis 0. It assumes that all inputs of a request have the same number of rows, and that no input is empty.
"""
