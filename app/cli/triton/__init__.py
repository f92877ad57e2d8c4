"""Triton's model format: reads a config.pbtxt, matches it to a model, and writes a model that Triton loads."""
