"""Branches and loops that depend on the inputs, as `If` and `Loop` nodes."""
