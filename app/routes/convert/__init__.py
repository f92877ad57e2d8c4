"""The routes that convert a model."""
