"""Detects the format of an uploaded file without running any of it."""
