"""The pool and the converters, spread over a Ray cluster. Only `driver` and `on_node.actor` import Ray."""
