"""A Ray cluster on loopback, and the pool on it against the local one."""
