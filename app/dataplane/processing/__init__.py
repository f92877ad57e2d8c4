"""Requests that send text or images, and replies that carry labels or embeddings."""
