"""A model's own pre- and post-processing: text and images to tensors, and tensors to embeddings and labels."""
