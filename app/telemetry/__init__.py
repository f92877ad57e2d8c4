"""The access log, and the counters behind `/metrics`."""
