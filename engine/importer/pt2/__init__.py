"""`.pt2` files from `torch.export`, read as data.

`torch.export.load` unpickles freely, evaluates the file's formulas and guards as Python, and loads its libraries.
"""
