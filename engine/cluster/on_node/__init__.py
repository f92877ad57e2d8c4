"""The code that runs on a Ray node."""
