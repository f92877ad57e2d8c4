"""The requests, the load generator and the report of `graphferry bench`."""
