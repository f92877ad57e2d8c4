"""The worker pool: `client` in the front process, `service` in a process of its own, and `worker` for each share."""
