"""Reads `.pt2` files from `torch.export` as data.

`torch.export.load` is unsafe: it unpickles anything, evaluates the file's guards as Python, and loads its libraries.
"""
