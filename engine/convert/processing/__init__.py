"""Reads a model's tokenizer, preprocessor and labels, and checks by trial runs that they fit it."""
