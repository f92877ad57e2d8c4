"""Converts many models in one command: finds them in folders and Triton repositories, and reports on each."""
