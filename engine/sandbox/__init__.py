"""The sandbox of converters and workers. docs/security.md says what it defends against."""
