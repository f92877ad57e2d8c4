"""Starting child processes, and messages between them."""
