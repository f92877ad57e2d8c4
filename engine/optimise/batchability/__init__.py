"""Proves that a graph treats the rows of a batch apart, by following the batch axis through every node.

The proof compares two runs: one request alone, and that request merged with others along axis 0. It assumes that
within each request all inputs have the same number of rows, and that no input is empty.
"""
