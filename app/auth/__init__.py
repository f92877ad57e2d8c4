"""Who may use the server: API keys, allowed hosts and origins, and where it may listen."""
