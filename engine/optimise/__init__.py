"""What makes a converted model quicker to serve: the proof that it can be batched, and a fused copy."""
