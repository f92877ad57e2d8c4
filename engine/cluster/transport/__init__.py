"""Messages and files between the server and Ray actors."""
