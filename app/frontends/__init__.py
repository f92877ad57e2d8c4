"""Extra frontends: processes that serve HTTP and share the main process's worker pool (`--fronts`)."""
