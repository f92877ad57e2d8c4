"""Infers the dtypes and shapes of a TorchScript file's inputs from its layers, for a file that does not record them."""
