"""The HTTP transport: connections, their limits, and what every request passes through."""
