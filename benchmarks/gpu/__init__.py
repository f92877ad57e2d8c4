"""Benchmarks and tools for GPUs. The benchmark runs on the CPU too."""
