"""The commands. Each is a client of the HTTP API, so a file gets the same treatment with a server or without."""
