"""Converts a stored model again, and compares the new build with the old."""
