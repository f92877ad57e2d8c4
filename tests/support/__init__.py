"""Servers, models and other helpers that tests and benchmarks share."""
