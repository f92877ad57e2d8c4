"""The wire formats of inference requests and responses."""
