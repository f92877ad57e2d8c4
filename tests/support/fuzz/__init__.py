"""Seeds and properties for fuzzing the parsers."""
