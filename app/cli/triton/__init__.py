"""Triton model repositories: reading one, publishing its versions, and writing one."""
