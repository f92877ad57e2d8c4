"""Properties of the parsers that read what others send. `make test` samples them, and atheris searches them."""
