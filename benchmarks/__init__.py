"""Measurements against peers, and checks that are too slow for `make test`. docs/benchmarks.md has the figures."""
