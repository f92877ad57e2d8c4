"""What keeps an uploaded model inside its process. docs/security.md says what is defended."""
