"""The routes that list, change, download and delete stored models."""
