"""HTTP and the command line. Never imports torch."""
