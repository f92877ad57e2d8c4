"""What runs a stored model. Nothing here imports torch."""
