"""The web page. Its files are under `static/`, and are served as they are."""
