"""The pool and the converters, spread over a Ray cluster. Only `link` and `actor` import Ray."""
