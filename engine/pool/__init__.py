"""The worker pool. `pool` runs it in the main process, `remote` reaches it from others, and `lanes` is a worker."""
