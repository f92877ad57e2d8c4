"""A PyTorch program as plain Python structures, whichever kind of file it came from."""
