"""Adds, rebuilds and deletes models, using the store, the converters and the pool."""
