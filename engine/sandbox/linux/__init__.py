"""The kernel interfaces that the sandbox uses."""
