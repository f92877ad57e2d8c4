"""The converter for PyTorch files: drives importing, lowering and verification."""
