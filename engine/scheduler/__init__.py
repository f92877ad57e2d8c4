"""Decides which worker runs which requests, and when. It does no I/O."""
